// What the description of one layer keeps alive: the files that it reads, mapped, and its scales and biases.
#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "hostmoe/checkpoint.hpp"
#include "io/file.hpp"
#include "sources/source.hpp"

namespace hostmoe::checkpoint {

// What may be missing of a model's files.
enum class Download {
  finished,
  // A file may end anywhere after its header, and a folder may have its settings alone. The model can then be
  // described, but what is absent reads as zeros, so it must never be loaded.
  unfinished,
};

// One file of a model.
struct ModelFile {
  std::filesystem::path path;
  std::function<io::Mapping()> map;
  bool is_cut = false;

  // `earlier` is how many of the model's files have been opened before.
  static ModelFile open(const std::filesystem::path& path, std::size_t earlier = 0);

  // If the file is shorter than its header says, this makes it read as so many zeros.
  void stand_in_if_shorter(std::uint64_t stated_size);
};

// A tensor that is one expert's, or has a share for each, or serves them all.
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
  explicit LayerStorage(int layer = 0, sources::ModelSize model = {})
      : layer_(layer), model_size_(std::make_shared<sources::ModelSize>(std::move(model))) {}
  LayerStorage(const LayerStorage&) = delete;
  LayerStorage& operator=(const LayerStorage&) = delete;

  // Other layers may keep the files mapped, so the last of a layer in LiveLayers takes its bytes out of the resident
  // set.
  ~LayerStorage();

  [[nodiscard]] int layer() const { return layer_; }
  [[nodiscard]] const std::shared_ptr<const sources::ModelSize>& model_size() const { return model_size_; }

  // Maps the file if need be. Throws Error if the file ends too soon.
  std::span<const std::byte> bytes(const ModelFile& file, std::uint64_t offset, std::uint64_t size);

  // Returns null if the bytes lie in none of the files.
  [[nodiscard]] const io::Mapping* mapping_of(std::span<const std::byte> bytes) const;

  std::span<const float> keep(std::vector<float> values) { return floats_.emplace_back(std::move(values)); }

  void note(TensorUse use) {
    const int key = std::max(use.expert, TensorUse::kStacked);
    uses_.emplace(key, std::pair(uses_.size(), std::move(use)));
  }

  // The expert's share of each tensor noted.
  [[nodiscard]] std::vector<StoredTensor> tensors_of(int expert) const;

  // The tensors are noted only for that, and a model has hundreds of thousands.
  void forget_tensors() { uses_.clear(); }

  // Returns a copy of mapped bytes. A file that has been truncated gives an Error here, and not a SIGBUS.
  [[nodiscard]] std::vector<std::byte> read(std::span<const std::byte> bytes) const;

  // Throws Error if any of the files has changed since it was opened.
  void check_unchanged() const;

 private:
  friend class LiveLayers;

  void release(std::span<const std::byte> bytes) const;

  int layer_;
  std::shared_ptr<const sources::ModelSize> model_size_;
  std::map<const ModelFile*, io::Mapping> mappings_;
  std::map<const std::byte*, const io::Mapping*> mappings_by_address_;
  bool releases_when_destroyed_ = false;
  std::shared_ptr<const LayerStorage> first_of_layer_;
  std::vector<std::span<const std::byte>> given_out_;
  std::deque<std::vector<float>> floats_;

  // They are by expert, with those for all under kStacked, and are numbered in the order in which they were noted.
  std::multimap<int, std::pair<std::size_t, TensorUse>> uses_;
};

// A layer may be described again while it runs in place, and its pages must stay when that description goes. So later
// storages of a layer keep the first alive, and only that one releases them. Any thread may use it.
class LiveLayers {
 public:
  void add(const std::shared_ptr<LayerStorage>& storage);

 private:
  std::mutex mutex_;
  std::map<int, std::weak_ptr<const LayerStorage>> first_storages_;
};

}  // namespace hostmoe::checkpoint
