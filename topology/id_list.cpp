#include "topology/id_list.hpp"

#include <hwloc.h>

#include <charconv>
#include <cstdint>
#include <memory>
#include <new>
#include <optional>

#include "base/errors.hpp"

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

std::string format_ids(const std::vector<int>& ids) {
  const std::unique_ptr<hwloc_bitmap_s, decltype(&hwloc_bitmap_free)> set(hwloc_bitmap_alloc(), hwloc_bitmap_free);
  if (!set) throw std::bad_alloc();
  for (const int id : ids) {
    if (id < 0 || id > UINT16_MAX) throw invalid_argument("no CPU or node has the id {}", id);
    if (hwloc_bitmap_set(set.get(), id) != 0) throw std::bad_alloc();
  }
  std::string text(hwloc_bitmap_list_snprintf(nullptr, 0, set.get()), ' ');
  hwloc_bitmap_list_snprintf(text.data(), text.size() + 1, set.get());
  return text;
}

// hwloc's parser would read 010 as 8, and 08 or 3-1 as an empty list without an error.
std::vector<int> parse_ids(std::string_view text) {
  std::vector<int> ids;
  for (std::size_t start = 0; start <= text.size();) {
    const std::string_view range = text.substr(start, text.find(',', start) - start);
    const std::size_t dash = range.find('-');
    const std::optional<int> first = parse_id(range.substr(0, dash));
    const std::optional<int> last = dash == std::string_view::npos ? first : parse_id(range.substr(dash + 1));
    if (!first || !last || *last < *first) throw invalid_argument("'{}' is not a list such as 0-3,8", text);
    for (int id = *first; id <= *last; ++id) ids.push_back(id);
    start += range.size() + 1;
  }
  return ids;
}

}  // namespace hostmoe::topology
