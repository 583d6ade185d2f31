// A Hugging Face folder: config.json, and model.safetensors or shards, with an index or without. Mistral's own folders
// have params.json, and "consolidated" in place of "model".
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <vector>

#include "checkpoint/hub/config.hpp"
#include "checkpoint/hub/index.hpp"
#include "checkpoint/layer_storage.hpp"
#include "checkpoint/model.hpp"
#include "io/safetensors.hpp"

namespace hostmoe::checkpoint {

struct HubTensor {
  std::string name;
  io::TensorEntry entry;
  int shard;
};

// A tensor that is not of the routed experts.
struct OtherTensor {
  std::string name;
  std::uint64_t bytes;
};

struct HubFiles {
  HubConfig config;
  std::vector<std::filesystem::path> paths;      // The settings come first.
  std::vector<ModelFile> shards;                 // those with experts
  std::map<int, std::vector<HubTensor>> layers;  // their experts' tensors
  std::map<int, std::vector<RouterTensor>> routers;
  std::vector<OtherTensor> others;
  Download download = Download::finished;
  Presence presence = Presence::whole;  // With its settings alone, the folder has no layers here.

  // Throws Error, without the file's name, if its header is malformed or the index does not fit it.
  void add(ModelFile file, const std::string& name_in_index = {}, const ShardIndex* index = nullptr);
};

// The folder, if the path is one, or is a JSON or safetensors file in one.
std::optional<std::filesystem::path> hub_folder_of(const std::filesystem::path& path);

// Throws Error, naming the file, if one is missing or malformed. `given_file`, which may be empty, chooses between two
// copies of the model.
HubFiles open_hub_files(const std::filesystem::path& folder, const std::string& given_file,
                        Download download = Download::finished);

}  // namespace hostmoe::checkpoint
