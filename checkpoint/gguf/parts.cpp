#include "checkpoint/gguf/parts.hpp"

#include <fmt/format.h>

#include <cmath>

#include "checkpoint/gguf/tensors.hpp"
#include "checkpoint/model.hpp"

namespace hostmoe::checkpoint {
namespace {

GgufHeader read_header(ModelFile& file, Download download) {
  const io::Mapping mapping = file.map();
  GgufHeader header = naming_errors(file.path, [&] { return parse_gguf(mapping); });
  for (auto& entry : header.tensors) {
    GgufTensor& tensor = entry.second;
    if (download == Download::finished || !tensor.is_last) continue;
    constexpr double kImpossibleBytes = 0x1p60;
    const auto size = static_cast<std::uint64_t>(std::min(bytes_in(tensor), kImpossibleBytes));
    tensor.room = std::max(tensor.room, size);
    file.stand_in_if_shorter(tensor.offset + size);
  }
  return header;
}

// Types differ from layer to layer, so no part stands for the others.
void check_part_has_begun(const std::filesystem::path& path) {
  if (std::error_code ignored; !exists(path, ignored))
    io::fail(path, "it is missing: the header of every part is needed, which is within its first 32 MB");
}

struct Position {
  int index;
  int count;

  bool operator==(const Position&) const = default;
  [[nodiscard]] std::string suffix() const { return fmt::format("-{:05}-of-{:05}.gguf", index + 1, count); }
};

// Merging parts leaves a count of 0.
Position position_of(const ModelFile& file, const GgufHeader& header) {
  const double count = header.number("split.count").value_or(0);
  const double index = header.number("split.no").value_or(0);
  if (count == 0 || count == 1) return {0, 1};
  if (!(count <= kMaxFiles && index >= 0 && index < count) || count != std::floor(count)) {
    io::fail(file.path,
             fmt::format("split.no is {} and split.count is {}; the limit is {} parts", index, count, kMaxFiles));
  }
  return {static_cast<int>(index), static_cast<int>(count)};
}

}  // namespace

GgufParts open_gguf_parts(const std::filesystem::path& path, Download download) {
  GgufParts parts;
  std::vector<ModelFile>& files = parts.files;
  GgufHeader& header = parts.header;
  header = read_header(files.emplace_back(ModelFile::open(path)), download);
  const Position given = position_of(files.front(), header);
  if (given.count == 1) return parts;
  // Links are not followed: in a hub's cache they lead to files named by their hashes.
  std::string stem = path.string();
  if (!stem.ends_with(given.suffix())) {
    io::fail(files.front().path,
             fmt::format("it is one part of a split model, and the others can be found only if its name ends in {}",
                         given.suffix()));
  }
  stem.resize(stem.size() - given.suffix().size());

  files.clear();
  std::map<std::string, GgufTensor> tensors;
  for (Position wanted{0, given.count}; wanted.index < wanted.count; ++wanted.index) {
    if (download == Download::unfinished) check_part_has_begun(stem + wanted.suffix());
    ModelFile& file = files.emplace_back(ModelFile::open(stem + wanted.suffix(), files.size()));
    GgufHeader part = read_header(file, download);
    if (const Position found = position_of(file, part); found != wanted) {
      io::fail(file.path, fmt::format("despite its name, it is part {} of {}", found.index + 1, found.count));
    }
    for (auto& entry : part.tensors) entry.second.part = wanted.index;
    tensors.merge(part.tensors);
    if (!part.tensors.empty()) {
      io::fail(file.path,
               fmt::format("tensor '{}' is in an earlier part too", io::printable(part.tensors.begin()->first)));
    }
    if (wanted.index == 0) header = std::move(part);
  }
  header.tensors = std::move(tensors);
  const auto found = static_cast<double>(header.tensors.size());
  if (const double stated = header.number("split.tensors.count").value_or(found); stated != found) {
    io::fail(files.front().path,
             fmt::format("its parts hold {} tensors, not {}: they are not all of one model", found, stated));
  }
  return parts;
}

}  // namespace hostmoe::checkpoint
