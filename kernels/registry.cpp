#include "kernels/registry.hpp"

#include <array>

#include "base/errors.hpp"
#include "base/text.hpp"
#include "kernels/formats/list.hpp"
#include "kernels/formats/narrow.hpp"
#include "kernels/formats/rows.hpp"

namespace hostmoe {
namespace {

template <class F>
concept PublicFormat = requires {
  F::kId;
};

template <class F>
constexpr kernels::FormatInfo describe() {
  using namespace kernels;
  FormatInfo info{kFormatIndex<F>,
                  F::kName,
                  F::kBlockColumns,
                  F::kBlockBytes,
                  kPackedBlockBytes<F>,
                  F::kBlockBytes % F::kBlockColumns == 0 ? 1 : F::kBlockColumns,
                  F::kFields[std::size(F::kFields) - 1].width,
                  !IntegerFormat<F> && !CodebookFormat<F>,
                  kFormatIndex<F>,
                  decode_row<F>,
                  unpack_row<F>,
                  unpack_blocks<F>};
  if constexpr (CodebookFormat<F>) {
    info.wide_index = kFormatIndex<typename F::Wide>;
    info.narrow_blocks = narrowing::narrow_blocks<F>;
  }
  if constexpr (PublicFormat<F>) static_assert(static_cast<int>(F::kId) == kFormatIndex<F>, "listed out of order");
  return info;
}

template <class... F>
constexpr auto infos_of(kernels::FormatList<F...> /*list*/) {
  return std::array{describe<F>()...};
}

template <class... F>
constexpr auto ids_of(kernels::FormatList<F...> /*list*/) {
  std::array<Format, (int{PublicFormat<F>} + ...)> ids{};
  for (std::size_t i = 0; i < ids.size(); ++i) ids[i] = static_cast<Format>(i);
  return ids;
}

constexpr auto kIds = ids_of(kernels::AllFormats{});
constexpr auto kInfos = infos_of(kernels::AllFormats{});

}  // namespace

const kernels::FormatInfo& kernels::FormatInfo::wide() const { return kInfos[wide_index]; }

std::optional<Format> kernels::FormatInfo::public_id() const {
  return index < std::ssize(kIds) ? std::optional(kIds[index]) : std::nullopt;
}

std::size_t kernels::FormatInfo::row_bytes(int columns) const {
  if (columns < 0 || columns % row_multiple != 0)
    throw invalid_argument("{} rows hold a multiple of {} weights, not {}", name, row_multiple, columns);
  return static_cast<std::size_t>(columns) * block_bytes / block_columns;
}

std::span<const kernels::FormatInfo> kernels::format_infos() { return kInfos; }

const kernels::FormatInfo& kernels::format_info(Format format) {
  const auto index = static_cast<std::size_t>(format);
  if (index >= kIds.size()) throw invalid_argument("{} is not a weight format", static_cast<int>(format));
  return kInfos[index];
}

std::span<const Format> all_formats() { return kIds; }

std::string_view format_name(Format format) { return kernels::format_info(format).name; }

std::optional<Format> find_format(std::string_view name) {
  for (const Format format : kIds) {
    if (lower_case(std::string(name)) == format_name(format)) return format;
  }
  return std::nullopt;
}

std::size_t row_bytes(Format format, int columns) { return kernels::format_info(format).row_bytes(columns); }

}  // namespace hostmoe
