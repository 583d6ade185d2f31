// The little that a runtime does with CUDA, for the benchmark and the tests. Like the library, it opens the driver at
// run time. Failures throw Error.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "hostmoe/stream.hpp"

namespace hostmoe::bench {

// Owns what it allocates and creates, until it is destroyed.
class Gpu {
 public:
  using Graph = std::shared_ptr<void>;

  explicit Gpu(int device = 0);
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;
  ~Gpu();

  [[nodiscard]] static int count();
  [[nodiscard]] std::string name() const;

  [[nodiscard]] void* allocate(std::size_t bytes);

  template <class T>
  [[nodiscard]] std::span<T> allocate_pinned(std::size_t count) {
    return {static_cast<T*>(allocate_pinned_bytes(count * sizeof(T))), count};
  }

  [[nodiscard]] Stream new_stream();
  void copy(Stream stream, void* to, const void* from, std::size_t bytes) const;
  void synchronize(Stream stream) const;

  // Holds the stream until the pinned word is no longer 0.
  void hold(Stream stream, const std::uint32_t* word) const;

  [[nodiscard]] Graph capture(Stream stream, const std::function<void()>& enqueue) const;
  void launch(const Graph& graph, Stream stream) const;

 private:
  void* allocate_pinned_bytes(std::size_t bytes);
  void make_current() const;

  int device_ = 0;
  void* context_ = nullptr;
  std::vector<std::shared_ptr<void>> resources_;
};

}  // namespace hostmoe::bench
