#include "topology/id_list.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <optional>

#include "hostmoe/error.hpp"

namespace hostmoe::topology {
namespace {

// Sixteen bits hold every id that Linux gives out, and keep a mistyped range from filling the memory.
std::optional<int> parse_id(std::string_view text) {
  while (text.starts_with(' ')) text.remove_prefix(1);
  while (text.ends_with(' ')) text.remove_suffix(1);
  std::uint16_t id = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), id);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return id;
}

}  // namespace

std::string format_ids(std::vector<int> ids) {
  std::sort(ids.begin(), ids.end());
  ids.erase(std::unique(ids.begin(), ids.end()), ids.end());
  std::vector<std::string> runs;
  for (std::size_t first = 0, last = 0; first < ids.size(); first = ++last) {
    while (last + 1 < ids.size() && ids[last + 1] == ids[last] + 1) ++last;
    runs.push_back(first == last ? fmt::format("{}", ids[first]) : fmt::format("{}-{}", ids[first], ids[last]));
  }
  return fmt::format("{}", fmt::join(runs, ","));
}

std::vector<int> parse_ids(std::string_view text) {
  std::vector<int> ids;
  for (std::size_t start = 0; start <= text.size();) {
    const std::string_view run = text.substr(start, text.find(',', start) - start);
    const std::size_t dash = run.find('-');
    const std::optional<int> first = parse_id(run.substr(0, dash));
    const std::optional<int> last = dash == std::string_view::npos ? first : parse_id(run.substr(dash + 1));
    if (!first || !last || *last < *first) throw Error(fmt::format("'{}' is not a list such as 0-3,8", text));
    for (int id = *first; id <= *last; ++id) ids.push_back(id);
    start += run.size() + 1;
  }
  return ids;
}

}  // namespace hostmoe::topology
