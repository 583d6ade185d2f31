// A Hugging Face folder: config.json, and model.safetensors or the shards that its index lists.
#pragma once

#include <deque>
#include <filesystem>
#include <map>
#include <optional>
#include <vector>

#include "checkpoint/hub/config.hpp"
#include "checkpoint/layer_storage.hpp"
#include "io/safetensors.hpp"

namespace hostmoe::checkpoint {

struct HubTensor {
  std::string name;
  io::TensorEntry entry;
  int shard;
};

struct HubFiles {
  HubConfig config;
  std::vector<std::filesystem::path> paths;
  std::vector<ModelFile> shards;                 // those with experts
  std::map<int, std::vector<HubTensor>> layers;  // their experts' tensors

  // Throws Error, without the file's name, if its header is malformed.
  void add(ModelFile file);
};

// The folder, if the path is one, or is a JSON or safetensors file in one.
std::optional<std::filesystem::path> hub_folder_of(const std::filesystem::path& path);

// Throws Error, naming the file, if one is missing or malformed.
HubFiles open_hub_files(const std::filesystem::path& folder);

}  // namespace hostmoe::checkpoint
