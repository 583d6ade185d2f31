#include "cpu_backend/moe/packed_layer.hpp"

#include <algorithm>
#include <cstdint>
#include <limits>

#include "cpu_backend/moe/arithmetic.hpp"
#include "cpu_backend/moe/engine.hpp"
#include "cpu_backend/moe/load_job.hpp"
#include "cpu_backend/moe/validate.hpp"
#include "hostmoe/error.hpp"
#include "kernels/onednn/onednn_tile.hpp"

namespace hostmoe::moe {
namespace {

int onednn_threshold(Kernels choice, bool float_weights, const kernels::KernelTable& table) {
  constexpr int kNever = kernels::kMaxTileTokens + 1;
  switch (choice) {
    case Kernels::automatic: return float_weights ? kernels::onednn_break_even(table) : kNever;
    case Kernels::builtin: return kNever;
    case Kernels::onednn: return 1;
  }
  throw Error("LayerOptions::kernels is not one of the choices");
}

PackedProjection lay_out(const Engine& engine, const Projection& source, int rows, int columns, int row_unit,
                         const LayerOptions& options) {
  const Format format = source.format;
  const kernels::FormatKernels& tiles = engine.kernels().formats[static_cast<int>(format)];
  const bool float_weights = tiles.multiply_quantized == nullptr;
  const bool float_input = float_weights || options.precise || options.kernels == Kernels::onednn;

  PackedProjection packed;
  packed.format = &kernels::format_info(format);
  packed.source_rows = rows;
  packed.source_columns = columns;
  packed.columns = packed.format->packed_columns(columns);
  packed.panel_bytes = packed.format->panel_bytes(columns);
  packed.rows = split_rows(rows, row_unit, engine.partitions());
  packed.input = float_input ? Encoding::floats : Encoding::quantized;
  packed.multiply = float_input ? tiles.multiply_float : tiles.multiply_quantized;
  packed.expand = tiles.expand;
  packed.onednn_from_tokens = onednn_threshold(options.kernels, float_weights, engine.kernels());
  packed.scales.assign(source.scales.begin(), source.scales.end());
  for (std::size_t first = 0; first < source.bias.size(); first += rows) {
    std::ranges::copy(source.bias.subspan(first, rows), std::back_inserter(packed.bias));
    packed.bias.resize(packed.bias.size() + packed.padded_rows() - rows);
  }
  return packed;
}

Activation with_real_limit(Activation activation) {
  constexpr float kOaiLimit = 7;
  if (activation.limit != 0) return activation;
  activation.limit = activation.kind == ActivationKind::swiglu_oai ? kOaiLimit : std::numeric_limits<float>::infinity();
  return activation;
}

}  // namespace

std::vector<RowRange> split_rows(int rows, int unit, std::span<const topology::Partition> partitions) {
  const std::int64_t units = divide_up(rows, unit);
  std::int64_t workers = 0;
  for (const topology::Partition& partition : partitions) workers += partition.workers;

  std::vector<RowRange> ranges;
  if (workers == 0) return ranges;
  std::int64_t workers_so_far = 0;
  int first = 0;
  for (const topology::Partition& partition : partitions) {
    workers_so_far += partition.workers;
    const int end = static_cast<int>((units * workers_so_far + workers / 2) / workers) * unit;
    ranges.push_back({first, end - first});
    first = end;
  }
  return ranges;
}

PackedLayer::PackedLayer(Engine& engine, const Experts& source, const LayerOptions& options)
    : experts(source.count),
      hidden_size(source.hidden_size),
      intermediate_size(source.intermediate_size),
      activation(with_real_limit(source.activation)),
      router_weight_on_input(source.router_weight_on_input) {
  validate(source);
  // Gate and up rows become down's columns, so they come in whole slices.
  gate = activation.gated()
             ? lay_out(engine, source.gate, intermediate_size, hidden_size, kernels::kSliceColumns, options)
             : lay_out(engine, {source.up.format}, 0, hidden_size, kernels::kSliceColumns, options);
  up = lay_out(engine, source.up, intermediate_size, hidden_size, kernels::kSliceColumns, options);
  down = lay_out(engine, source.down, hidden_size, intermediate_size, kernels::kPanelRows, options);

  for (int partition = 0; partition < static_cast<int>(engine.partitions().size()); ++partition) {
    const auto bytes_of = [&](const PackedProjection& projection) {
      constexpr std::size_t kCacheLine = 64;
      return round_up(projection.expert_bytes(partition) * experts, kCacheLine);
    };
    memory.push_back(engine.allocate(partition, bytes_of(gate) + bytes_of(up) + bytes_of(down)));
    std::byte* next = memory.back().data();
    for (PackedProjection* projection : {&gate, &up, &down}) {
      projection->panels.push_back(next);
      next += bytes_of(*projection);
    }
  }

  LoadJob job(engine, source, *this);
  engine.pool().run(job);
  job.rethrow();
}

std::size_t PackedLayer::bytes() const {
  std::size_t total = 0;
  for (const topology::Pages& pages : memory) total += pages.size();
  for (const PackedProjection* projection : {&gate, &up, &down}) {
    total += sizeof(float) * (projection->scales.size() + projection->bias.size());
  }
  return total;
}

}  // namespace hostmoe::moe
