#include "settings/environment.hpp"

#include <fmt/ranges.h>
#include <unistd.h>

#include <charconv>
#include <cstdlib>
#include <mutex>
#include <numeric>
#include <set>
#include <utility>

#include "base/errors.hpp"
#include "base/text.hpp"
#include "topology/placement.hpp"

namespace hostmoe::settings {
namespace {

constexpr std::string_view kPrefix = "HOSTMOE_";

// A name with one of these parts is no typing error. Kubernetes sets the first two kinds for each service whose name
// begins with "hostmoe", and the rest belong to our build and tests.
constexpr std::string_view kPartsOfOtherNames[] = {"_SERVICE_", "_PORT_",     "_BUILD_",    "_LLAMA_CPP_DIR",
                                                   "_SOAK_",    "_EXPECTED_", "_SIMULATE_", "HOSTMOE_DECODE"};

// A file of variables that was written on Windows leaves a carriage return at the end of each value.
std::string_view stripped(std::string_view text) {
  constexpr std::string_view kSpaces = " \t\r\n";
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(kSpaces)));
  return text.substr(0, text.find_last_not_of(kSpaces) + 1);
}

// A number without a unit is refused unless it is 0, since "4" more likely means gigabytes than bytes.
std::optional<std::uint64_t> bytes_in(std::string_view size) {
  constexpr std::pair<std::string_view, double> kUnits[] = {
      {"b", 1},      {"kb", 1e3},   {"mb", 1e6},     {"gb", 1e9},     {"tb", 1e12},    {"k", 0x1p10},  {"m", 0x1p20},
      {"g", 0x1p30}, {"t", 0x1p40}, {"kib", 0x1p10}, {"mib", 0x1p20}, {"gib", 0x1p30}, {"tib", 0x1p40}};
  double number = 0;
  const auto [end, error] = std::from_chars(size.data(), size.data() + size.size(), number);
  if (error != std::errc()) return std::nullopt;
  const std::string_view name = stripped(size.substr(end - size.data()));
  if (name.empty() && number == 0) return 0;
  for (const auto& [unit, bytes] : kUnits) {
    if (unit == name && number >= 0 && number * bytes < 0x1p62) return static_cast<std::uint64_t>(number * bytes);
  }
  return std::nullopt;
}

// Throws Error if the row does not allow the value.
std::string canonical_value(const Setting& setting, const std::string& text) {
  std::string word = canonical_name(text);
  switch (setting.kind) {
    case Kind::flag:
    case Kind::lenient_flag:
      if (word == "0" || word == "false" || word == "off" || word == "no") return "0";
      if (word == "1" || word == "true" || word == "on" || word == "yes" || setting.kind != Kind::flag) return "1";
      break;
    case Kind::thread_count: {
      unsigned count = 0;
      const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), count);
      if (error == std::errc() && *end == '\0' && count <= topology::kMaxThreads) return std::to_string(count);
      break;
    }
    case Kind::size:
      if (const std::optional<std::uint64_t> bytes = bytes_in(word)) return std::to_string(*bytes);
      break;
    case Kind::id_list: return topology::format_ids(topology::parse_ids(text));
    case Kind::choice:
      if (std::ranges::count(setting.choices, word) > 0) return word;
      break;
    case Kind::name: return word;
    case Kind::text: return text;
  }
  throw invalid_argument("not an allowed value");
}

// Levenshtein's distance. None of the libraries that we link has it.
std::size_t edits_between(std::string_view from, std::string_view to) {
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    for (std::size_t end = 1, diagonal = row[0]++; end < row.size(); ++end) {
      const std::size_t replacing = diagonal + (letter == to[end - 1] ? 0 : 1);
      diagonal = std::exchange(row[end], std::min({replacing, row[end] + 1, row[end - 1] + 1}));
    }
  }
  return row.back();
}

// It suggests the nearest name in the table, unless more than half of the letters after the prefix differ.
std::string warning_about(const std::string& name) {
  const auto edits = [&](const Setting& row) {
    return edits_between(canonical_name(name), canonical_name(std::string(row.name)));
  };
  const Setting& nearest = *std::ranges::min_element(kTable, {}, edits);
  const bool is_near = 2 * edits(nearest) <= std::max(name.size(), nearest.name.size()) - kPrefix.size();
  return fmt::format("{} is not a setting of hostmoe, and has no effect{}", name,
                     is_near ? fmt::format(": did you mean {}?", nearest.name) : "");
}

}  // namespace

std::optional<std::string> read(std::string_view name) {
  const Setting* setting = std::ranges::find(kTable, name, &Setting::name);
  if (setting == std::end(kTable)) throw invalid_argument("{} is not a setting of hostmoe", name);
  const char* given = std::getenv(std::string(name).c_str());  // NOLINT(concurrency-mt-unsafe): hostmoe sets none
  const std::string text(stripped(given != nullptr ? given : ""));
  if (text.empty()) return std::nullopt;
  try {
    return canonical_value(*setting, text);
  } catch (const Error&) {
    throw invalid_argument("{} must be {}, not '{}'", name, allowed_values(*setting), text);
  }
}

std::optional<std::string> read_foreign(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): the library sets none
  return value != nullptr ? std::optional<std::string>(value) : std::nullopt;
}

std::string canonical_name(std::string name) {
  name = lower_case(std::move(name));
  std::ranges::replace(name, '-', '_');
  return name == "auto" ? "automatic" : name;
}

std::optional<std::uint64_t> parse_size(const std::string& text) { return bytes_in(canonical_name(text)); }

std::string allowed_values(const Setting& setting) {
  const Names choices = setting.choices;
  switch (setting.kind) {
    case Kind::flag:
    case Kind::lenient_flag: return "0 or 1";
    case Kind::thread_count: return fmt::format("a whole number up to {}", topology::kMaxThreads);
    case Kind::size: return "a size such as 8GB";
    case Kind::id_list: return "a list such as 0-3,8";
    case Kind::choice:
      return fmt::format("{} or {}", fmt::join(choices.first(choices.size() - 1), ", "), choices.back());
    case Kind::name: return "a name";
    case Kind::text: break;
  }
  return "text";
}

std::vector<std::string> new_warnings() {
  static std::mutex mutex;
  static auto& reported = *new std::set<std::string>;  // It is never destroyed, since a thread may be here at exit.
  std::vector<std::string> warnings;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const std::string name(text.substr(0, text.find('=')));
    const auto is_in_name = [&](std::string_view part) { return (name + "_").find(part) != std::string::npos; };
    if (!name.starts_with(kPrefix) || std::ranges::count(kTable, name, &Setting::name) > 0 ||
        std::ranges::any_of(kPartsOfOtherNames, is_in_name))
      continue;
    const std::lock_guard lock(mutex);
    if (reported.insert(name).second) warnings.push_back(warning_about(name));
  }
  return warnings;
}

}  // namespace hostmoe::settings
