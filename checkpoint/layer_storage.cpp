#include "checkpoint/layer_storage.hpp"

#include <utility>

#include "base/errors.hpp"

namespace hostmoe::checkpoint {

ModelFile ModelFile::open(const std::filesystem::path& path, std::size_t earlier) {
  constexpr std::size_t kMostOpenFiles = 512;  // A process may often have only 1,024.
  return {path, [file = std::make_shared<io::SharedFile>(path, earlier < kMostOpenFiles)] { return file->map(); }};
}

void ModelFile::stand_in_if_shorter(std::uint64_t stated_size) {
  if (map().bytes.size() >= stated_size) return;
  is_cut = true;
  map = [name = path, stated_size] { return naming_errors(name, [&] { return io::map_zeros(stated_size); }); };
}

void refuse_unknown_tensor(std::string_view name) {
  throw unsupported("tensor '{}' has no place in this layer's experts, and ignoring it could give wrong results",
                    io::printable(name));
}

std::span<const std::byte> LayerStorage::bytes(const ModelFile& file, std::uint64_t offset, std::uint64_t size) {
  if (!mappings_.contains(&file)) {
    const io::Mapping& mapping = mappings_.emplace(&file, file.map()).first->second;
    mappings_by_address_.emplace(mapping.bytes.data(), &mapping);
  }
  const std::span<const std::byte> whole = mappings_.at(&file).bytes;
  if (offset > whole.size() || size > whole.size() - offset)
    throw bad_file("its data ends beyond the file's {} bytes: the file is truncated", whole.size());
  return given_out_.emplace_back(whole.subspan(offset, size));
}

// A layer may have thousands of tensors, which mostly lie back to back.
LayerStorage::~LayerStorage() {
  if (!releases_when_destroyed_) return;
  std::ranges::sort(given_out_, std::less<>(), [](auto bytes) { return bytes.data(); });
  std::span<const std::byte> run;
  for (const std::span<const std::byte> next : given_out_) {
    if (next.data() == run.data() + run.size()) {
      run = {run.data(), run.size() + next.size()};
    } else {
      release(std::exchange(run, next));
    }
  }
  release(run);
}

const io::Mapping* LayerStorage::mapping_of(std::span<const std::byte> bytes) const {
  const auto after = mappings_by_address_.upper_bound(bytes.data());
  if (after == mappings_by_address_.begin() || !std::prev(after)->second->holds(bytes)) return nullptr;
  return std::prev(after)->second;
}

std::vector<std::byte> LayerStorage::read(std::span<const std::byte> bytes) const {
  const io::Mapping* mapping = mapping_of(bytes);
  return mapping != nullptr ? mapping->read(bytes) : std::vector<std::byte>(bytes.size());
}

void LayerStorage::check_unchanged() const {
  for (const auto& entry : mappings_) {
    if (entry.second.file) entry.second.file->check_unchanged();
  }
}

std::vector<StoredTensor> LayerStorage::tensors_of(int expert) const {
  std::map<std::size_t, TensorUse> in_order;
  for (const int key : {TensorUse::kStacked, expert}) {
    for (auto [use, end] = uses_.equal_range(key); use != end; ++use) in_order.insert(use->second);
  }
  std::vector<StoredTensor> tensors;
  for (auto& [number, use] : in_order) {
    if (use.expert == TensorUse::kStacked) {
      const std::size_t size = use.bytes.size() / use.shape[0];
      use.bytes = use.bytes.subspan(expert * size, size);
      use.shape.erase(use.shape.begin());
    }
    tensors.push_back({use.name, use.type, use.shape, read(use.bytes)});
  }
  check_unchanged();
  return tensors;
}

void LayerStorage::release(std::span<const std::byte> bytes) const {
  if (const io::Mapping* mapping = mapping_of(bytes)) mapping->release(bytes);
}

void LiveLayers::add(const std::shared_ptr<LayerStorage>& storage) {
  const std::lock_guard lock(mutex_);
  std::weak_ptr<const LayerStorage>& first = first_storages_[storage->layer()];
  storage->first_of_layer_ = first.lock();
  if (storage->first_of_layer_) return;
  storage->releases_when_destroyed_ = true;
  first = storage;
}

}  // namespace hostmoe::checkpoint
