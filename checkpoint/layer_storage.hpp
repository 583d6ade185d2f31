// What the description of one layer keeps alive: the files that it reads, mapped, and its scales and biases.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "hostmoe/checkpoint.hpp"
#include "io/file.hpp"

namespace hostmoe::checkpoint {

// One file of a model.
struct ModelFile {
  std::filesystem::path path;
  std::function<io::Mapping()> map;

  static ModelFile open(const std::filesystem::path& path);
};

// A tensor that is one expert's, or has a slice for each, or serves them all.
struct TensorUse {
  static constexpr int kStacked = -1;
  static constexpr int kShared = -2;

  std::string name;
  std::string type;
  std::vector<std::int64_t> shape;  // slowest dimension first
  std::span<const std::byte> bytes;
  int expert;
};

[[noreturn]] void refuse_unknown_tensor(std::string_view name);

class LayerStorage {
 public:
  // Maps the file if need be. Throws Error if the file ends too soon.
  std::span<const std::byte> bytes(const ModelFile& file, std::uint64_t offset, std::uint64_t size);

  std::span<const float> keep(std::vector<float> values) { return floats_.emplace_back(std::move(values)); }

  void note(TensorUse use) { uses_.push_back(std::move(use)); }

  // The expert's share of each tensor noted.
  [[nodiscard]] std::vector<StoredTensor> tensors_of(int expert) const;

  // The tensors are noted only for that, and a model has hundreds of thousands.
  void forget_tensors() { uses_ = std::vector<TensorUse>(); }

  // Takes bytes of any file out of the resident set.
  void release(std::span<const std::byte> bytes) const;

 private:
  std::map<const ModelFile*, io::Mapping> mappings_;
  std::deque<std::vector<float>> floats_;
  std::vector<TensorUse> uses_;
};

}  // namespace hostmoe::checkpoint
