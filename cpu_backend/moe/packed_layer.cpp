#include "cpu_backend/moe/packed_layer.hpp"

#include <algorithm>
#include <cstdint>
#include <limits>

#include "cpu_backend/moe/arithmetic.hpp"
#include "cpu_backend/moe/engine.hpp"
#include "cpu_backend/moe/expert_map.hpp"
#include "cpu_backend/moe/holding.hpp"
#include "cpu_backend/moe/load_job.hpp"
#include "cpu_backend/moe/packed_rows.hpp"
#include "cpu_backend/moe/validate.hpp"
#include "hostmoe/error.hpp"
#include "kernels/onednn/choice.hpp"

namespace hostmoe::moe {
namespace {

void choose_kernels(const kernels::KernelTable& table, const LayerOptions& options, bool is_down,
                    PackedProjection& packed) {
  const kernels::FormatInfo& format = packed.format->wide();
  const kernels::FormatKernels tiles = table.format(format.index);
  packed.pack = table.format(packed.format->index).pack;
  packed.widen = table.format(packed.format->index).widen;
  packed.expand = tiles.expand;
  packed.tile = options.precise ? tiles.precise : tiles.usual;

  const bool always = options.kernels == Kernels::onednn;
  if (options.kernels == Kernels::builtin) return;
  if (options.kernels != Kernels::automatic && !always) throw Error("LayerOptions::kernels is not one of the choices");
  if (!options.precise && (always || table.matmul.has_amx)) {
    packed.onednn = kernels::onednn_kind(table, format, packed.columns, !is_down);
  }
  if (const std::optional<int> tokens = always ? 1 : kernels::onednn_break_even(table, format, packed.onednn)) {
    packed.onednn_from_tokens = *tokens;
    packed.onednn_input = kernels::onednn_input(table, format, packed.onednn);
  }
}

std::vector<float> with_padded_rows(std::span<const float> values, const PackedProjection& packed) {
  std::vector<float> padded;
  padded.reserve(values.size() / packed.source_rows * packed.padded_rows());
  for (std::size_t first = 0; first < values.size(); first += packed.source_rows) {
    std::ranges::copy(values.subspan(first, packed.source_rows), std::back_inserter(padded));
    padded.resize(padded.size() + packed.padded_rows() - packed.source_rows);
  }
  return padded;
}

PackedProjection lay_out(const Engine& engine, const Residency& residency, const Projection& source, int rows,
                         int columns, bool is_down, const LayerOptions& options) {
  PackedProjection packed;
  packed.residency = &residency;
  if (const PackedRows* lent = PackedRows::of(source)) {
    if (lent->engine.lock().get() != &engine) throw Error("Matrices serve only the backend that packed them");
    packed.lender = source.source;
    packed.format = &lent->format;
    packed.rows = lent->packed->up.rows;
    packed.panels = lent->packed->up.panels;
  } else {
    packed.source = kernels::rows_of(source, residency.experts(), rows, columns);
    packed.format = &held_format(packed.source->format, options);
    // Gate and up rows become down's columns, so they come in whole slices.
    packed.rows = split_rows(rows, is_down ? kernels::kPanelRows : kernels::kSliceColumns, engine.partitions());
  }
  packed.source_rows = rows;
  packed.source_columns = columns;
  packed.columns = packed.format->packed_columns(columns);
  packed.panel_bytes = packed.format->panel_bytes(columns);

  if (std::ssize(source.scales) == residency.experts()) {
    packed.scales.assign(source.scales.begin(), source.scales.end());
  } else {
    packed.row_scales = with_padded_rows(source.scales, packed);
  }
  packed.bias = with_padded_rows(source.bias, packed);

  choose_kernels(engine.kernels(), options, is_down, packed);
  return packed;
}

// Returns the experts that the layer has. Errors start with their name.
Experts check(const Experts& source, const LayerOptions& options) {
  try {
    validate(source, options);
    Experts experts = options.expert_map.empty() ? source : map_experts(source, options.expert_map);
    if (options.check_memory) check_free_memory(weight_bytes(experts, options));
    return experts;
  } catch (const Error& error) {
    if (source.name.empty()) throw;
    throw Error(source.name + ": " + error.what());
  }
}

constexpr std::size_t kCacheLine = 64;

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

int PackedProjection::partition_of(int row) const {
  const auto holds_row = [&](RowRange range) { return row < range.first + range.count; };
  return static_cast<int>(std::ranges::find_if(rows, holds_row) - rows.begin());
}

void PackedProjection::copy_row(int expert, int row, std::byte* out) const {
  if (source) {
    const std::byte* found = source->read(expert, row, 1, out).data;
    if (found != out) std::copy_n(found, source->row_size, out);
  } else {
    format->unpack_row(panel(partition_of(row), expert, row), row % kernels::kPanelRows, source_columns, out);
  }
}

// The scratch holds the wide panel, the packed one and the source's rows, as far as each is needed.
const std::byte* PackedProjection::ready_panel(int partition, int expert, int row, std::byte* scratch,
                                               const std::byte* upcoming) const {
  std::byte* packed = scratch + (widen != nullptr ? round_up(format->wide().panel_bytes(columns), kCacheLine) : 0);
  if (source) {
    const int count = std::clamp(source_rows - row, 0, kernels::kPanelRows);
    const kernels::Rows found = count > 0 ? source->read(expert, row, count, packed + panel_bytes) : kernels::Rows{};
    pack(found.data, found.stride, count, source_columns, packed, upcoming);
  }
  if (widen != nullptr) widen(source ? packed : panel(partition, expert, row), columns, scratch, upcoming);
  return scratch;
}

std::size_t PackedProjection::scratch_bytes() const {
  return round_up(widen != nullptr ? format->wide().panel_bytes(columns) : 0, kCacheLine) +
         round_up(panels.empty() ? panel_bytes + kernels::kPanelRows * source->row_size : 0, kCacheLine);
}

PackedLayer::PackedLayer(Engine& engine, const Experts& source, const LayerOptions& options)
    : PackedLayer(check(source, options), engine, options, true) {}

std::unique_ptr<const PackedLayer> PackedLayer::product(Engine& engine, const Projection& source, int count,
                                                        int outputs, int inputs, const LayerOptions& options) {
  validate(source, count, outputs, inputs, options);
  if (options.check_memory) check_free_memory(weight_bytes(source, count, outputs, inputs, options));
  const Experts ungated{.count = count,
                        .hidden_size = inputs,
                        .intermediate_size = outputs,
                        .up = source,
                        .activation = {ActivationKind::relu2}};
  return std::unique_ptr<const PackedLayer>(new PackedLayer(ungated, engine, options, false));
}

PackedLayer::PackedLayer(const Experts& source, Engine& engine, const LayerOptions& options, bool has_down)
    : experts(source.count),
      hidden_size(source.hidden_size),
      intermediate_size(source.intermediate_size),
      activation(with_real_limit(source.activation)),
      router_weight_on_input(source.router_weight_on_input),
      residency(experts, options.left_out) {
  const auto first = [&](const Projection& projection) {
    return lay_out(engine, residency, projection, intermediate_size, hidden_size, false, options);
  };
  if (activation.gated()) gate = first(source.gate);
  up = first(source.up);
  if (has_down) down = lay_out(engine, residency, source.down, hidden_size, intermediate_size, true, options);
  for (const kernels::InputCodec* codec : {up.tile.input, up.onednn_input, gate.tile.input, gate.onednn_input}) {
    if (codec != nullptr && std::ranges::count(hidden_codecs, codec) == 0) hidden_codecs.push_back(codec);
  }

  if (options.layout != Layout::in_place) allocate(engine);
  load_weights(engine, *this, options);
  if (options.layout == Layout::in_place) {
    source_owner = source.owner;
  } else {
    for (PackedProjection* projection : {&gate, &up, &down}) projection->source.reset();
  }
}

void PackedLayer::allocate(Engine& engine) {
  for (int partition = 0; partition < std::ssize(engine.partitions()); ++partition) {
    const auto bytes_of = [&](const PackedProjection& projection) {
      return projection.source ? round_up(projection.expert_bytes(partition) * residency.held(), kCacheLine) : 0;
    };
    memory.push_back(engine.allocate(partition, bytes_of(gate) + bytes_of(up) + bytes_of(down)));
    std::byte* next = memory.back().data();
    for (PackedProjection* projection : {&gate, &up, &down}) {
      if (projection->source) projection->panels.push_back(next);
      next += bytes_of(*projection);
    }
  }
}

std::vector<const PackedProjection*> PackedLayer::projections() const {
  if (is_product()) return {&up};
  if (activation.gated()) return {&gate, &up, &down};
  return {&up, &down};
}

std::size_t PackedLayer::bytes() const {
  std::size_t total = 0;
  for (const topology::Pages& pages : memory) total += pages.size();
  for (const PackedProjection* projection : projections()) {
    total += sizeof(float) * (projection->scales.size() + projection->row_scales.size() + projection->bias.size());
  }
  return total;
}

}  // namespace hostmoe::moe
