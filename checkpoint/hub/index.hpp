// The index of a model's shards. It decides which file a tensor comes from, since people replace some tensors by adding
// a shard, and take shards over from another model.
#pragma once

#include <map>
#include <span>
#include <string>

#include "io/safetensors.hpp"

namespace hostmoe::checkpoint {

class ShardIndex {
 public:
  // Throws Error, without the file's name.
  explicit ShardIndex(std::span<const std::byte> file);

  // Each shard's name, and how many tensors of experts it should have.
  [[nodiscard]] const std::map<std::string, std::size_t>& shards() const { return shards_; }

  // Leaves those of a shard's tensors that belong to the model's experts. Throws Error if some are missing.
  void select(const std::string& shard, std::map<std::string, io::TensorEntry>& tensors) const;

 private:
  std::map<std::string, std::size_t> shards_;
  std::map<std::string, std::string> shard_of_;  // This has only the tensors of experts.
};

}  // namespace hostmoe::checkpoint
