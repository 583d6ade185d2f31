#include "cpu_backend/moe/layout/decision.hpp"

#include <algorithm>

#include "cpu_backend/moe/layout/ledger.hpp"
#include "sources/source.hpp"
#include "topology/free_memory.hpp"

namespace hostmoe::moe {
namespace {

using BytesByFormat = std::map<Format, double>;

double total_of(const BytesByFormat& bytes) {
  double total = 0;
  for (const auto& entry : bytes) total += entry.second;
  return total;
}

BytesByFormat by_format(std::span<const PlannedWeights> weights) {
  BytesByFormat bytes;
  for (const PlannedWeights& each : weights) bytes[each.format] += each.bytes;
  return bytes;
}

// Those that come from packed Matrices have no bytes here.
std::vector<PlannedWeights> packed_sizes(std::span<const GivenProjection> projections, LayerOptions options) {
  options.layout = Layout::packed;
  std::vector<PlannedWeights> sizes;
  for (const GivenProjection& given : projections)
    sizes.push_back({given.projection.format, static_cast<double>(weight_bytes({&given, 1}, options))});
  return sizes;
}

const sources::ModelSize* checkpoints_size(std::span<const GivenProjection> projections) {
  return is_from_checkpoint(projections) ? projections.front().projection.source.rows->checkpoint->model.get()
                                         : nullptr;
}

// Each Matrices is a load of its own.
int loads_in_layer(std::span<const GivenProjection> projections) { return projections.size() == 1 ? 3 : 1; }

int loads_in_model(std::span<const GivenProjection> projections, const LayerOptions& options) {
  if (options.model_layers > 0) return options.model_layers;
  constexpr int kMostLayers = 128;  // No published model has so many with experts.
  const sources::ModelSize* size = checkpoints_size(projections);
  return (size != nullptr ? size->layers : kMostLayers) * loads_in_layer(projections);
}

// The other layers are taken to leave out, repeat and quantize as many of their experts as this one does.
BytesByFormat model_bytes(std::span<const GivenProjection> projections, const BytesByFormat& own, int loads) {
  const sources::ModelSize* size = checkpoints_size(projections);
  const bool has_all_layers = size != nullptr && size->layer_bytes > 0 && loads > 1;
  BytesByFormat bytes = has_all_layers ? size->bytes : own;
  const double scale = has_all_layers ? total_of(own) / size->layer_bytes / size->layers : 1;
  for (auto& entry : bytes) entry.second *= scale * loads;
  return bytes;
}

// How many times as large the load may grow. Experts that it leaves out may come later, and must then be widened like
// the others, so widening is priced for all. Several ranks are taken to divide those experts among them.
double growth_of(const GivenProjection& given, const LayerOptions& options, int ranks) {
  const int held = std::max(Residency(given.experts, options.left_out).held(), 1);
  return std::max(static_cast<double>(given.experts) / held / ranks, 1.0);
}

// Returns a layout for each projection. They are all in place, or none is.
std::vector<Layout> plan_layouts(std::span<const GivenProjection> projections, std::span<const PlannedWeights> sizes,
                                 const LayerOptions& options, const LayoutAdvice& advice) {
  const bool may_stay = can_do_without_copy(projections, options);
  const bool may_widen =
      std::ranges::any_of(sizes, [](const PlannedWeights& each) { return extra_bytes(each, Layout::widened) > 0; });
  const std::optional<std::uint64_t> free = may_stay || may_widen ? topology::read_free_memory() : std::nullopt;
  if (!free) return std::vector(sizes.size(), Layout::packed);

  const int loads = loads_in_model(projections, options);
  BytesByFormat own = by_format(sizes);
  const BytesByFormat model = model_bytes(projections, own, loads);
  Holdings held = read_ledger(loads);

  MemoryOutlook memory = advice.memory;
  memory.free = static_cast<double>(*free);
  memory.addresses = topology::read_free_addresses();
  memory.wanted = std::max(total_of(model) - total_of(held.loaded), total_of(own)) + held.in_place;
  memory.copied = held.copied;
  memory.extra = held.extra;
  memory.is_guess = options.model_layers == 0;
  if (may_stay && !has_room_for_copy(memory, total_of(own))) return std::vector(sizes.size(), Layout::in_place);

  const double growth = growth_of(projections.front(), options, memory.ranks);
  memory.wanted += (growth - 1) * total_of(model) + held.promised;
  std::vector<PlannedWeights> now(sizes.begin(), sizes.end());
  for (PlannedWeights& each : now) each.bytes *= growth;
  std::vector<PlannedWeights> later;
  for (const auto& [format, bytes] : model)
    later.push_back({format, growth * std::max(bytes - held.loaded[format] - own[format], 0.0)});
  return choose_layouts(now, later, memory, advice.speeds);
}

}  // namespace

LayoutDecision decide_layout(std::vector<GivenProjection> projections, const LayerOptions& options,
                             const LayoutAdvice& advice) {
  const std::vector<PlannedWeights> sizes = packed_sizes(projections, options);
  LayoutDecision decision{std::move(projections), options};
  if (options.layout == Layout::automatic) {
    const std::vector<Layout> layouts = plan_layouts(decision.projections, sizes, options, advice);
    decision.options.layout = layouts.front() == Layout::in_place ? Layout::in_place : Layout::packed;
    for (std::size_t i = 0; i < layouts.size(); ++i) decision.projections[i].is_widened = layouts[i] == Layout::widened;
  }
  const std::size_t copied = weight_bytes(decision.projections, decision.options);
  if (options.check_memory) check_free_memory({copied});

  Holdings holdings{.loaded = by_format(sizes), .copied = static_cast<double>(copied)};
  if (decision.options.layout != Layout::in_place) {
    const double added = holdings.copied - total_of(holdings.loaded);
    holdings.extra = added * growth_of(decision.projections.front(), options, advice.memory.ranks);
    holdings.promised = holdings.extra - added;
  } else if (is_from_checkpoint(decision.projections)) {
    holdings.in_place = total_of(holdings.loaded);  // A program's own arrays never counted as free.
  }
  decision.ledger_entry = enter_in_ledger(loads_in_model(decision.projections, options), std::move(holdings));
  return decision;
}

bool is_from_checkpoint(std::span<const GivenProjection> projections) {
  return std::ranges::all_of(projections, [](const GivenProjection& given) {
    return given.projection.source.rows && given.projection.source.rows->checkpoint;
  });
}

// Without the check of the memory, the program relies on swap. Matrices promise that their source can go.
bool can_do_without_copy(std::span<const GivenProjection> projections, const LayerOptions& options) {
  return options.layout == Layout::in_place ||
         (options.layout == Layout::automatic && options.check_memory && options.quantize_bits == 0 &&
          projections.size() > 1 && is_from_checkpoint(projections));
}

}  // namespace hostmoe::moe
