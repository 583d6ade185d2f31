#include "checkpoint/hub/files.hpp"

#include <dirent.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <set>

#include "base/errors.hpp"
#include "checkpoint/hub/tensors.hpp"
#include "checkpoint/model.hpp"
#include "io/json.hpp"

namespace hostmoe::checkpoint {
namespace {

namespace fs = std::filesystem;

using Names = std::set<std::string>;

constexpr std::string_view kShardExtension = ".safetensors";
constexpr std::string_view kMistralStem = "consolidated";

// Also a broken link, as an interrupted download leaves in the hub's cache.
bool is_listed(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

// Hidden files are left out, such as those that macOS puts beside each file on a foreign disk.
Names names_in(const fs::path& folder) {
  Names names;
  // The standard library's iterator ends the process if it cannot allocate.
  const std::unique_ptr<DIR, int (*)(DIR*)> entries(opendir(folder.c_str()), closedir);
  while (const dirent* entry =
             entries ? readdir(entries.get()) : nullptr) {  // NOLINT(concurrency-mt-unsafe): ours alone
    if (entry->d_name[0] != '.') names.insert(entry->d_name);
  }
  return names;
}

Names shards_among(Names names, bool of_mistral) {
  std::erase_if(names, [&](const std::string& name) {
    return !name.ends_with(kShardExtension) || name.starts_with(kMistralStem) != of_mistral;
  });
  return names;
}

template <class Parse>
auto parse_file(const fs::path& path, HubFiles& files, Parse parse) {
  const std::vector<std::byte> text = io::read_json_file(path);
  files.paths.push_back(path);
  return naming_errors(path, [&] { return parse(text); });
}

bool has_pytorch_files(const Names& names) {
  return std::ranges::any_of(
      names, [](const std::string& name) { return name.starts_with("pytorch_model") || name.ends_with(".pth"); });
}

[[noreturn]] void refuse_folder(const fs::path& folder, std::string_view missing) {
  std::string_view advice;
  const Names names = names_in(folder);
  for (const std::string& name : names) {
    if (name.ends_with(".gguf")) advice = "; for a GGUF model, name one of its files";
    if (name == "snapshots") advice = "; in the hub's cache, name a folder under snapshots";
  }
  if (has_pytorch_files(names)) advice = "; PyTorch's own files are not read";
  throw bad_file("{}: the folder has no {}{}", folder.string(), missing, advice);
}

// Without an index, only names such as model-00002-of-00005.safetensors show that a download is incomplete. This
// returns how many such shards there are and how many there should be, if those differ.
std::optional<std::pair<std::size_t, std::size_t>> shortfall_of(const Names& shards) {
  constexpr std::string_view kOf = "-of-";
  std::map<std::size_t, std::size_t> found;  // by the count that their names state
  for (const std::string& name : shards) {
    std::size_t stated = 0;
    if (const std::size_t at = name.rfind(kOf); at != std::string::npos)
      std::from_chars(name.data() + at + kOf.size(), name.data() + name.size(), stated);
    ++found[stated];
  }
  for (const auto& [stated, count] : found) {
    if (count < stated) return std::pair(count, stated);
  }
  return std::nullopt;
}

bool has_header(const fs::path& shard) {
  std::error_code ignored;
  if (!is_regular_file(shard, ignored) || file_size(shard, ignored) < io::kSignatureBytes) return false;
  std::array<std::byte, io::kSignatureBytes> start{};
  io::InputFile(shard).read(0, start);
  return !io::is_lfs_pointer(start);
}

void add_shard(HubFiles& files, const fs::path& folder, const std::string& name, const ShardIndex* index = nullptr) {
  const ModelFile file = ModelFile::open(folder / name, files.paths.size());
  (void)file.map();  // its errors have the name already
  files.paths.push_back(file.path);
  naming_errors(file.path, [&] { files.add(file, name, index); });
}

void read_settings(HubFiles& files, const fs::path& folder, bool is_mistral) {
  if (const fs::path params = folder / "params.json"; is_mistral && is_listed(params)) {
    files.config = parse_file(params, files, parse_mistral_params);
    return;
  }
  if (!is_listed(folder / "config.json")) refuse_folder(folder, is_mistral ? "params.json" : "config.json");
  files.config = parse_file(folder / "config.json", files, parse_hub_config);
  if (const fs::path gptq = folder / "quantize_config.json";
      files.config.quantization.method.empty() && is_listed(gptq)) {
    files.config.quantization = parse_file(gptq, files, parse_quantize_config);
  }
}

}  // namespace

void HubFiles::add(ModelFile file, const std::string& name_in_index, const ShardIndex* index) {
  std::map<std::string, io::TensorEntry> tensors = io::parse_safetensors(file.map(), download == Download::unfinished);
  std::uint64_t stated_size = 0;
  for (const auto& tensor : tensors) stated_size = std::max(stated_size, tensor.second.offset + tensor.second.size);
  file.stand_in_if_shorter(stated_size);
  if (file.is_cut) presence = Presence::headers;
  for (const auto& [name, entry] : tensors) {
    if (!parse_hub_name(name)) others.push_back({name, entry.size});
    std::string_view role = name;
    const std::optional<int> layer = take_layer(role);
    if (const std::optional<RouterPart> part = layer ? router_part_of(role) : std::nullopt)
      routers[*layer].push_back({*part, entry.dtype, entry.shape, file, entry.offset});
  }
  if (index != nullptr) index->select(name_in_index, tensors);
  bool has_experts = false;
  for (auto& [name, entry] : tensors) {
    const std::optional<HubName> parsed = parse_hub_name(name);
    if (!parsed) continue;
    layers[parsed->layer].push_back({name, std::move(entry), static_cast<int>(shards.size())});
    has_experts = true;
  }
  if (has_experts) shards.push_back(std::move(file));
}

// Links are not followed: in a hub's cache they lead to files named by their hashes.
std::optional<fs::path> hub_folder_of(const fs::path& path) {
  std::error_code ignored;
  if (fs::is_directory(path, ignored)) return path;
  if (!is_listed(path) || (path.extension() != ".json" && path.extension() != kShardExtension)) return std::nullopt;
  return path.has_parent_path() ? path.parent_path() : ".";
}

HubFiles open_hub_files(const fs::path& folder, const std::string& given_file, Download download) {
  // Mistral's folders often hold the model twice, and people download either.
  const Names names = names_in(folder);
  const bool may_lack_shards = download == Download::unfinished && !has_pytorch_files(names);
  const bool is_mistral =
      (!shards_among(names, true).empty() && (given_file.starts_with(kMistralStem) || given_file == "params.json" ||
                                              !names.contains("config.json") || shards_among(names, false).empty())) ||
      (may_lack_shards && names.contains("params.json") && !names.contains("config.json"));
  HubFiles files;
  files.download = download;
  read_settings(files, folder, is_mistral);

  const std::string whole = fmt::format("{}{}", is_mistral ? kMistralStem : "model", kShardExtension);
  Names shards;
  std::optional<ShardIndex> index;
  std::optional<std::pair<std::size_t, std::size_t>> shortfall;
  if (is_listed(folder / whole)) {
    shards = {whole};
  } else if (const fs::path path = folder / (whole + ".index.json"); is_listed(path)) {
    index = parse_file(path, files, [](std::span<const std::byte> text) { return ShardIndex(text); });
    for (const auto& entry : index->shards()) shards.insert(entry.first);
  } else {
    shards = shards_among(names, is_mistral);
    shortfall = shortfall_of(shards);
  }

  const auto has_begun = [&](const std::string& name) { return has_header(folder / name); };
  if (may_lack_shards && (shards.empty() || shortfall || !std::ranges::all_of(shards, has_begun))) {
    files.presence = Presence::settings;
    return files;
  }
  if (shards.empty() && !index) refuse_folder(folder, "model.safetensors, and no shards");
  if (shortfall)
    io::fail(folder, fmt::format("it has no index, and only {} of {} shards", shortfall->first, shortfall->second));
  if (shards.size() > kMaxFiles) io::fail(folder, fmt::format("it has more than the limit of {} shards", kMaxFiles));
  for (const std::string& name : shards) add_shard(files, folder, name, index ? &*index : nullptr);
  return files;
}

}  // namespace hostmoe::checkpoint
