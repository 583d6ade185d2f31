#include "cpu_backend/moe/store/holding.hpp"

#include <fmt/format.h>

#include "base/rounding.hpp"
#include "cpu_backend/moe/store/residency.hpp"
#include "hostmoe/error.hpp"
#include "sources/source.hpp"
#include "topology/free_memory.hpp"

namespace hostmoe::moe {

const kernels::FormatInfo& held_format(const GivenProjection& given, const LayerOptions& options) {
  const Projection& projection = given.projection;
  if (const auto& shared = projection.source.store) return *shared->shape.format;
  const kernels::FormatInfo& source =
      projection.source.rows ? projection.source.rows->format : kernels::format_info(projection.format);
  if (source.is_float && options.quantize_bits != 0) {
    return kernels::format_info(options.quantize_bits == 8 ? Format::q8_0 : Format::q4_0);
  }
  return options.layout == Layout::widened || given.is_widened ? source.wide() : source;
}

// The rows of gate and up become the columns of down, so they come in whole slices.
std::vector<GivenProjection> projections_of(const Experts& experts) {
  const auto first = [&](const Projection& projection) {
    return lone_projection(projection, experts.count, experts.intermediate_size, experts.hidden_size);
  };
  const GivenProjection down{experts.down, experts.count, experts.hidden_size, experts.intermediate_size,
                             kernels::kPanelRows};
  if (experts.activation.gated()) return {first(experts.gate), first(experts.up), down};
  return {first(experts.up), down};
}

GivenProjection lone_projection(const Projection& projection, int experts, int rows, int columns) {
  return {projection, experts, rows, columns, kernels::kSliceColumns};
}

StoredShape stored_shape(const GivenProjection& given, const LayerOptions& options,
                         std::span<const topology::Partition> partitions) {
  if (const auto& shared = given.projection.source.store) return shared->shape;
  return {&held_format(given, options), given.rows, given.columns,
          topology::split_rows(given.rows, given.row_unit, partitions)};
}

std::size_t packed_expert_bytes(std::span<const GivenProjection> projections, const LayerOptions& options) {
  std::size_t bytes = 0;
  for (const GivenProjection& given : projections) {
    if (given.projection.source.store) continue;
    const int panels = round_up(given.rows, given.row_unit) / kernels::kPanelRows;
    bytes += panels * held_format(given, options).panel_bytes(given.columns);
  }
  return bytes;
}

std::size_t weight_bytes(std::span<const GivenProjection> projections, const LayerOptions& options) {
  if (options.layout == Layout::in_place) return 0;
  return packed_expert_bytes(projections, options) * Residency(projections.front().experts, options.left_out).held();
}

std::optional<std::size_t> check_free_memory(const MemoryNeeds& needs) {
  constexpr std::size_t kNegligible = std::size_t{16} << 20;  // Asking would take longer than packing so little.
  if (needs.weights + needs.most_workspace < kNegligible) return std::nullopt;
  const std::optional<std::uint64_t> free = topology::read_free_memory();
  if (!free) return std::nullopt;
  if (needs.weights + needs.least_workspace <= *free) return *free - needs.weights;
  const auto gigabytes = [](std::size_t bytes) { return static_cast<double>(bytes) / 1e9; };
  const std::string calls =
      needs.least_workspace > 0 ? fmt::format(" and their calls {:.2f} GB", gigabytes(needs.least_workspace)) : "";
  throw Error(ErrorKind::out_of_memory,
              fmt::format("the experts need {:.2f} GB{}, but only {:.2f} GB of memory are free: leave some out, or "
                          "compute them in place (HOSTMOE_CHECK_MEMORY=0 loads them anyway)",
                          gigabytes(needs.weights), calls, gigabytes(*free)));
}

}  // namespace hostmoe::moe
