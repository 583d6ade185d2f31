#include "checkpoint/hub/index.hpp"

#include <algorithm>
#include <set>
#include <tuple>

#include "base/errors.hpp"
#include "checkpoint/hub/tensors.hpp"
#include "checkpoint/model.hpp"
#include "io/json.hpp"

namespace hostmoe::checkpoint {
namespace {

// Within the folder, and safe to print. Accented letters are; the UTF-8 of control codes and direction marks starts so.
bool is_plain_name(const std::string& name) {
  const auto is_control = [](unsigned char byte) {
    return byte < 0x20 || byte == 0x7F || byte == 0xC2 || byte == 0xE2;
  };
  return !name.empty() && name[0] != '/' && std::ranges::count(std::filesystem::path(name), "..") == 0 &&
         std::ranges::none_of(name, is_control);
}

using MatrixId = std::tuple<int, int, Kind>;

std::optional<MatrixId> matrix_of(std::string_view tensor) {
  const std::optional<HubName> name = parse_hub_name(tensor);
  return name ? std::optional(MatrixId{name->layer, name->expert, name->kind}) : std::nullopt;
}

}  // namespace

ShardIndex::ShardIndex(std::span<const std::byte> file) {
  const io::JsonDocument document = io::parse_json_object(file);
  const auto map = document.root.find("weight_map");
  if (map == document.root.end() || !map->is_object()) throw bad_file("it has no weight_map");
  for (const auto& entry : map->items()) {
    const std::string shard = entry.value().is_string() ? entry.value().get<std::string>() : "";
    if (!shards_.contains(shard) && !is_plain_name(shard)) {
      throw bad_file("tensor '{}' is said to be in '{}', which is no file of the folder", io::printable(entry.key()),
                     io::printable(shard));
    }
    std::size_t& count = shards_[shard];
    if (shards_.size() > kMaxFiles) throw bad_file("it lists more than the limit of {} shards", kMaxFiles);
    if (!parse_hub_name(entry.key())) continue;
    shard_of_.emplace(entry.key(), shard);
    ++count;
  }
}

// Other loaders read all of a shard. So a tensor that the index has forgotten, such as a bias, goes with the matrix
// that it lies beside.
void ShardIndex::select(const std::string& shard, std::map<std::string, io::TensorEntry>& tensors) const {
  std::set<std::optional<MatrixId>> matrices;
  std::size_t found = 0;
  for (auto tensor = tensors.begin(); tensor != tensors.end();) {
    const auto listed = shard_of_.find(tensor->first);
    if (listed != shard_of_.end() && listed->second != shard) {
      tensor = tensors.erase(tensor);
      continue;
    }
    if (listed != shard_of_.end()) {
      matrices.insert(matrix_of(tensor->first));
      ++found;
    }
    ++tensor;
  }
  if (found < shards_.at(shard))
    throw bad_file("it has {} of the {} expert tensors that the index lists for it", found, shards_.at(shard));
  std::erase_if(tensors, [&](const auto& tensor) { return !matrices.contains(matrix_of(tensor.first)); });
}

}  // namespace hostmoe::checkpoint
