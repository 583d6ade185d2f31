#include "checkpoint/layer_storage.hpp"

#include <fmt/format.h>

#include "hostmoe/error.hpp"

namespace hostmoe::checkpoint {

ModelFile ModelFile::open(const std::filesystem::path& path) {
  return {path, [file = std::make_shared<io::InputFile>(path)] { return file->map(); }};
}

void refuse_unknown_tensor(std::string_view name) {
  throw Error(ErrorKind::unsupported,
              fmt::format("tensor '{}' has no place in this layer's experts, and ignoring it could give wrong results",
                          io::printable(name)));
}

std::span<const std::byte> LayerStorage::bytes(const ModelFile& file, std::uint64_t offset, std::uint64_t size) {
  if (!mappings_.contains(&file)) mappings_.emplace(&file, file.map());
  const std::span<const std::byte> whole = mappings_.at(&file).bytes;
  if (offset > whole.size() || size > whole.size() - offset) {
    throw Error(ErrorKind::bad_file,
                fmt::format("its data ends beyond the file's {} bytes: the file is truncated", whole.size()));
  }
  return whole.subspan(offset, size);
}

std::vector<StoredTensor> LayerStorage::tensors_of(int expert) const {
  std::vector<StoredTensor> tensors;
  for (TensorUse use : uses_) {
    if (use.expert == TensorUse::kStacked) {
      const std::size_t size = use.bytes.size() / use.shape[0];
      use.bytes = use.bytes.subspan(expert * size, size);
      use.shape.erase(use.shape.begin());
    }
    if (use.expert < 0 || use.expert == expert)
      tensors.push_back({use.name, use.type, use.shape, {use.bytes.begin(), use.bytes.end()}});
  }
  return tensors;
}

void LayerStorage::release(std::span<const std::byte> bytes) const {
  for (const auto& entry : mappings_) entry.second.release(bytes);
}

}  // namespace hostmoe::checkpoint
