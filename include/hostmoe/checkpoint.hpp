#pragma once

#include "hostmoe/require_cxx20.hpp"

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "hostmoe/export.h"
#include "hostmoe/weights.hpp"

namespace hostmoe {

/// A tensor, or one expert's slice of one, exactly as the file has it.
struct StoredTensor {
  std::string name{};
  std::string type{};                 ///< As the container spells it, such as "Q4_K" or "F8_E4M3".
  std::vector<std::int64_t> shape{};  ///< Slowest dimension first, in GGUF too.
  std::vector<std::byte> bytes{};
};

/// A model on disk. Opening it reads only its headers.
///
/// If a file's size or time of modification changes afterwards, then experts(), tensors(), a load and the calls of a
/// layer in place fail with an error that names it. Renaming another file over it is safe, and so is any change once
/// its layers are packed, until experts are loaded from it again.
///
/// The first read of a mapped file installs a handler for SIGBUS, which turns a truncated or unreadable page into an
/// Error and passes every other SIGBUS to the handler before it. Install your own first, or it takes that one's place.
class HOSTMOE_API Checkpoint {
 public:
  /// Opens a GGUF file, a split GGUF model by any of its parts, or a Hugging Face or Mistral folder, also by any of its
  /// JSON or safetensors files.
  static Checkpoint open(const std::filesystem::path& path);

  /// All the files that it reads.
  [[nodiscard]] std::vector<std::filesystem::path> files() const;

  /// The layers that have routed experts, in ascending order.
  [[nodiscard]] std::vector<int> layers() const;

  /// How many experts the model's router picks for a token, if the file says.
  [[nodiscard]] std::optional<int> top_k() const;

  /// Maps one layer's experts, and its router if that is in a known form. They stay mapped while the result, or a copy
  /// of it, lives. Throws Error for a layer that hostmoe cannot compute as the model defines it. A given activation
  /// replaces the architecture's, and is required if hostmoe does not know the architecture. A limit or alpha that is
  /// left at its default comes from the file, and a limit of infinity is none. If the file says otherwise, loading the
  /// result warns.
  [[nodiscard]] Experts experts(int layer, const std::optional<Activation>& activation = {}) const;

  /// Copies of all that the files hold for one expert: its weights, scales and biases. The first call for a layer
  /// indexes it, and the index stays with the checkpoint.
  [[nodiscard]] std::vector<StoredTensor> tensors(int layer, int expert) const;

 private:
  struct State;
  explicit Checkpoint(std::shared_ptr<const State> state);
  [[nodiscard]] const State& state() const;
  std::shared_ptr<const State> state_;
};

}  // namespace hostmoe
