// Keeps ggml's copy of packed weights out of the resident set.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace hostmoe::llama {

// The whole pages within some of ggml's memory.
class GgmlPages {
 public:
  explicit GgmlPages(std::span<std::byte> bytes);
  GgmlPages(const GgmlPages&) = delete;
  GgmlPages& operator=(const GgmlPages&) = delete;
  ~GgmlPages() { take_back(); }

  enum class Kind {
    mapped_file,  // What is given up comes back from the file if anything reads it.
    anonymous,    // What is given up is lost.
    other,        // It must not be given up.
  };
  [[nodiscard]] Kind kind() const { return kind_; }

  // As with `--load-mode mlock`.
  [[nodiscard]] bool were_locked() const { return were_locked_; }

  // Lost pages become inaccessible, so that a reader whom we have overlooked stops instead of computing with zeros.
  void give_up();
  [[nodiscard]] bool are_lost() const { return are_given_up_ && kind_ == Kind::anonymous; }

  // Lost pages become accessible again, and hold zeros.
  void take_back();

  // The size of all files that the process has mapped as llama.cpp maps a model, less the pages given up.
  static std::uint64_t mapped_bytes_in_use();

 private:
  std::span<std::byte> pages_;
  Kind kind_ = Kind::other;
  bool were_locked_ = false;
  bool are_given_up_ = false;
};

}  // namespace hostmoe::llama
