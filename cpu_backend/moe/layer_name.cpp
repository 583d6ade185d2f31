#include "cpu_backend/moe/layer_name.hpp"

#include <charconv>
#include <filesystem>
#include <nlohmann/json.hpp>

namespace hostmoe::moe {
namespace {

// A path may hold any bytes, but JSON and Prometheus take only UTF-8.
std::string as_utf8(std::string_view bytes) {
  using nlohmann::json;
  return json::parse(json(bytes).dump(-1, ' ', false, json::error_handler_t::replace)).get<std::string>();
}

// Folders can tell of users and projects, which those who read a server's metrics need not know.
std::string without_folders(const std::filesystem::path& given) {
  std::filesystem::path path = given.lexically_normal();
  if (!path.has_filename()) path = path.parent_path();
  // Hugging Face's cache keeps a model in models--OWNER--NAME/snapshots/COMMIT, and nobody knows it by its commit.
  constexpr std::string_view kRepository = "models--";
  const std::string repository = path.parent_path().parent_path().filename();
  if (path.extension().empty() && repository.starts_with(kRepository))
    return repository.substr(repository.rfind("--") + 2);
  return path.filename();
}

std::optional<int> number_in(std::string_view name) {
  for (const std::string_view word : {"layer ", "layers.", "blk."}) {
    const std::size_t place = name.rfind(word);
    if (place == std::string_view::npos) continue;
    const std::string_view rest = name.substr(place + word.size());
    if (int number = 0; std::from_chars(rest.data(), rest.data() + rest.size(), number).ec == std::errc())
      return number;
  }
  return std::nullopt;
}

}  // namespace

LayerName layer_name_of(std::string_view given) {
  const std::string name = as_utf8(given);
  const std::size_t comma = name.rfind(", layer ");
  const std::string first = without_folders(name.substr(0, comma));
  if (comma == std::string::npos) return {.text = first, .number = number_in(first)};
  const std::string rest = name.substr(comma);
  return {.text = first + rest, .model = first, .number = number_in(rest)};
}

}  // namespace hostmoe::moe
