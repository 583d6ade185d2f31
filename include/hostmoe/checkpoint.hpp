#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <vector>

#include "hostmoe/export.hpp"
#include "hostmoe/weights.hpp"

namespace hostmoe {

/// A model file. Opening it reads only its header.
class HOSTMOE_API Checkpoint {
 public:
  /// Opens a GGUF file, or a split model by any of its parts.
  static Checkpoint open(const std::filesystem::path& path);

  /// All the files that it reads.
  [[nodiscard]] std::vector<std::filesystem::path> files() const;

  /// The layers that have routed experts, in ascending order.
  [[nodiscard]] std::vector<int> layers() const;

  /// How many experts the model's router picks for a token, if the file says.
  [[nodiscard]] std::optional<int> top_k() const;

  /// Maps one layer's experts; they stay mapped while the result, or a copy of it, lives. Throws Error for a layer
  /// that hostmoe cannot compute as the model defines it. A given activation replaces the architecture's, and is
  /// required if hostmoe does not know the architecture.
  [[nodiscard]] Experts experts(int layer, const std::optional<Activation>& activation = {}) const;

 private:
  struct State;
  explicit Checkpoint(std::shared_ptr<const State> state);
  [[nodiscard]] const State& state() const;
  std::shared_ptr<const State> state_;
};

}  // namespace hostmoe
