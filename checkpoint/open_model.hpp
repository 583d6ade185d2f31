// A model in either container, whose errors name its path.
#pragma once

#include <filesystem>
#include <memory>

#include "checkpoint/model.hpp"

namespace hostmoe::checkpoint {

struct OpenModel {
  // See Checkpoint::open.
  OpenModel(const std::filesystem::path& given, Download download);

  // See Checkpoint::experts.
  [[nodiscard]] Experts experts(int layer, const std::optional<Activation>& activation) const;

  std::filesystem::path path;  // For a file of a Hugging Face folder, this is the folder.
  bool is_gguf = false;
  std::unique_ptr<Model> model;
  mutable LiveLayers live_layers;
};

}  // namespace hostmoe::checkpoint
