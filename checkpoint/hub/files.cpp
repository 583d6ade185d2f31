#include "checkpoint/hub/files.hpp"

#include <dirent.h>
#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "checkpoint/hub/tensors.hpp"
#include "checkpoint/model.hpp"
#include "hostmoe/error.hpp"
#include "io/json.hpp"

namespace hostmoe::checkpoint {
namespace {

namespace fs = std::filesystem;

// Also a broken link, as an interrupted download leaves in the hub's cache.
bool is_listed(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

template <class Parse>
auto parse_file(const fs::path& path, HubFiles& files, Parse parse) {
  const io::Mapping mapping = io::InputFile(path).map();
  files.paths.push_back(path);
  return io::naming_errors(path, [&] { return parse(mapping.bytes); });
}

[[noreturn]] void refuse_folder(const fs::path& folder, std::string_view missing) {
  std::string_view advice;
  // The standard library's iterator ends the process if it cannot allocate.
  const std::unique_ptr<DIR, int (*)(DIR*)> entries(opendir(folder.c_str()), closedir);
  while (const dirent* entry =
             entries ? readdir(entries.get()) : nullptr) {  // NOLINT(concurrency-mt-unsafe): ours alone
    const std::string_view name = entry->d_name;
    if (name.ends_with(".gguf")) advice = "; for a GGUF model, name one of its files";
    if (name == "snapshots") advice = "; in the hub's cache, name a folder under snapshots";
    if (name.starts_with("pytorch_model")) advice = "; PyTorch's own files are not read";
  }
  throw Error(ErrorKind::bad_file, fmt::format("{}: the folder has no {}{}", folder.string(), missing, advice));
}

// Within the folder, and safe to print. Accented letters are; the UTF-8 of control codes and direction marks starts so.
bool is_plain_name(const std::string& name) {
  const auto is_control = [](unsigned char byte) {
    return byte < 0x20 || byte == 0x7F || byte == 0xC2 || byte == 0xE2;
  };
  return !name.empty() && name[0] != '/' && std::ranges::count(fs::path(name), "..") == 0 &&
         std::ranges::none_of(name, is_control);
}

// For each shard, how many tensors of experts it should have.
std::map<std::string, std::size_t> parse_index(std::span<const std::byte> file) {
  const io::JsonDocument document = io::parse_json_object(file);
  const nlohmann::json& index = document.root;
  const auto map = index.find("weight_map");
  if (map == index.end() || !map->is_object()) throw Error(ErrorKind::bad_file, "it has no weight_map");
  std::map<std::string, std::size_t> shards;
  for (const auto& [tensor, shard] : map->items()) {
    const std::string name = shard.is_string() ? shard.get<std::string>() : "";
    if (!shards.contains(name) && !is_plain_name(name)) {
      throw Error(ErrorKind::bad_file, fmt::format("tensor '{}' is said to be in '{}', which is no file of the folder",
                                                   io::printable(tensor), io::printable(name)));
    }
    shards[name] += parse_hub_name(tensor) ? 1 : 0;
    if (shards.size() > kMaxFiles)
      throw Error(ErrorKind::bad_file, fmt::format("it lists more than the limit of {} shards", kMaxFiles));
  }
  return shards;
}

std::size_t tensor_count(const HubFiles& files) {
  std::size_t count = 0;
  for (const auto& entry : files.layers) count += entry.second.size();
  return count;
}

void add_shard(HubFiles& files, const fs::path& path, std::size_t expected) {
  const std::size_t before = tensor_count(files);
  const ModelFile file = ModelFile::open(path, files.shards.size());
  (void)file.map();  // its errors have the name already
  files.paths.push_back(path);
  io::naming_errors(path, [&] {
    files.add(file);
    if (const std::size_t found = tensor_count(files) - before; found < expected) {
      throw Error(ErrorKind::bad_file,
                  fmt::format("it has {} of the {} expert tensors that the index lists for it", found, expected));
    }
  });
}

}  // namespace

void HubFiles::add(ModelFile file) {
  const auto index = static_cast<int>(shards.size());
  bool has_experts = false;
  for (auto& [name, entry] : io::parse_safetensors(file.map().bytes)) {
    const std::optional<HubName> parsed = parse_hub_name(name);
    if (!parsed) continue;
    layers[parsed->layer].push_back({name, std::move(entry), index});
    has_experts = true;
  }
  if (has_experts) shards.push_back(std::move(file));
}

// Links are not followed: in a hub's cache they lead to files named by their hashes.
std::optional<fs::path> hub_folder_of(const fs::path& path) {
  std::error_code ignored;
  if (fs::is_directory(path, ignored)) return path;
  if (!is_listed(path) || (path.extension() != ".json" && path.extension() != ".safetensors")) return std::nullopt;
  return path.has_parent_path() ? path.parent_path() : ".";
}

HubFiles open_hub_files(const fs::path& folder) {
  HubFiles files;
  if (!is_listed(folder / "config.json")) refuse_folder(folder, "config.json");
  files.config = parse_file(folder / "config.json", files, parse_hub_config);
  if (const fs::path gptq = folder / "quantize_config.json";
      files.config.quantization.method.empty() && is_listed(gptq)) {
    files.config.quantization = parse_file(gptq, files, parse_quantize_config);
  }
  if (const fs::path whole = folder / "model.safetensors"; is_listed(whole)) {
    add_shard(files, whole, 0);
  } else if (const fs::path index = folder / "model.safetensors.index.json"; is_listed(index)) {
    for (const auto& [name, expected] : parse_file(index, files, parse_index))
      add_shard(files, folder / name, expected);
  } else {
    refuse_folder(folder, "model.safetensors and no model.safetensors.index.json");
  }
  return files;
}

}  // namespace hostmoe::checkpoint
