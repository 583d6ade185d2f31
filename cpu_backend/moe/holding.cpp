#include "cpu_backend/moe/holding.hpp"

#include <fmt/format.h>

#include "cpu_backend/moe/arithmetic.hpp"
#include "cpu_backend/moe/packed_rows.hpp"
#include "cpu_backend/moe/residency.hpp"
#include "hostmoe/error.hpp"
#include "kernels/row_source.hpp"
#include "topology/free_memory.hpp"

namespace hostmoe::moe {
namespace {

std::size_t matrix_bytes(const Projection& projection, int experts, int rows, int row_unit, int columns,
                         const LayerOptions& options) {
  if (PackedRows::of(projection) != nullptr) return 0;
  const kernels::FormatInfo& source = kernels::rows_of(projection, experts, rows, columns)->format;
  return held_format(source, options).panel_bytes(columns) * (round_up(rows, row_unit) / kernels::kPanelRows);
}

}  // namespace

const kernels::FormatInfo& held_format(const kernels::FormatInfo& source, const LayerOptions& options) {
  if (source.is_float && options.quantize_bits != 0) {
    return kernels::format_info(options.quantize_bits == 8 ? Format::q8_0 : Format::q4_0);
  }
  return kernels::format_infos()[options.layout == Layout::widened ? source.wide_index : source.index];
}

std::size_t packed_expert_bytes(const Experts& experts, const LayerOptions& options) {
  const auto bytes_of = [&](const Projection& projection, int rows, int row_unit, int columns) {
    return matrix_bytes(projection, experts.count, rows, row_unit, columns, options);
  };
  const auto first = [&](const Projection& projection) {
    return bytes_of(projection, experts.intermediate_size, kernels::kSliceColumns, experts.hidden_size);
  };
  return (experts.activation.gated() ? first(experts.gate) : 0) + first(experts.up) +
         bytes_of(experts.down, experts.hidden_size, kernels::kPanelRows, experts.intermediate_size);
}

std::size_t weight_bytes(const Experts& experts, const LayerOptions& options) {
  if (options.layout == Layout::in_place) return 0;
  return packed_expert_bytes(experts, options) * Residency(experts.count, options.left_out).held();
}

std::size_t weight_bytes(const Projection& projection, int count, int outputs, int inputs,
                         const LayerOptions& options) {
  return matrix_bytes(projection, count, outputs, kernels::kSliceColumns, inputs, options) * count;
}

void check_free_memory(std::size_t bytes) {
  constexpr std::size_t kNegligible = std::size_t{16} << 20;  // asking takes longer than packing a small layer
  if (bytes < kNegligible) return;
  if (const auto free = topology::read_free_memory(); free && bytes > *free) {
    throw Error(fmt::format(
        "the experts need {:.2f} GB, but only {:.2f} GB of memory are free: leave some out, or compute them in place",
        static_cast<double>(bytes) / 1e9, static_cast<double>(*free) / 1e9));
  }
}

}  // namespace hostmoe::moe
