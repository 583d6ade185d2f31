#include "kernels/registry.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "hostmoe/error.hpp"
#include "kernels/formats/list.hpp"
#include "kernels/formats/pack.hpp"

namespace hostmoe {
namespace {

template <class... F>
constexpr auto ids_of(kernels::FormatList<F...> /*list*/) {
  return std::array{F::kId...};
}

template <class... F>
constexpr auto infos_of(kernels::FormatList<F...> /*list*/) {
  return std::array{kernels::FormatInfo{F::kName, F::kBlockColumns, F::kBlockBytes, F::kRowMultiple,
                                        kernels::decode_row<F>, kernels::pack_panel<F>}...};
}

constexpr auto kIds = ids_of(kernels::AllFormats{});
constexpr auto kInfos = infos_of(kernels::AllFormats{});

constexpr bool listed_in_enumerator_order() {
  for (std::size_t i = 0; i < kIds.size(); ++i) {
    if (static_cast<std::size_t>(kIds[i]) != i) return false;
  }
  return true;
}
static_assert(listed_in_enumerator_order());

char ascii_lower(char letter) {
  return letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
}

}  // namespace

const kernels::FormatInfo& kernels::format_info(Format format) {
  const auto index = static_cast<std::size_t>(format);
  if (index >= kInfos.size()) throw Error(fmt::format("{} is not a weight format", static_cast<int>(format)));
  return kInfos[index];
}

std::span<const Format> all_formats() { return kIds; }

std::string_view format_name(Format format) { return kernels::format_info(format).name; }

std::optional<Format> find_format(std::string_view name) {
  for (const Format format : kIds) {
    if (std::ranges::equal(name, format_name(format), {}, ascii_lower)) return format;
  }
  return std::nullopt;
}

std::size_t row_bytes(Format format, int columns) {
  const kernels::FormatInfo& info = kernels::format_info(format);
  if (columns < 0 || columns % info.row_multiple != 0) {
    throw Error(fmt::format("{} rows hold a multiple of {} weights, not {}", info.name, info.row_multiple, columns));
  }
  return static_cast<std::size_t>(columns) * info.block_bytes / info.block_columns;
}

}  // namespace hostmoe
