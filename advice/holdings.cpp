#include "advice/holdings.hpp"

#include <algorithm>

#include "cpu_backend/moe/store/holding.hpp"
#include "cpu_backend/plugin_support.hpp"

namespace hostmoe::advice {
namespace {

moe::LayoutAdvice layout_advice_for(const Machine& machine, const Backend& backend) {
  moe::LayoutAdvice advice = detail::layout_advice_of(backend);
  if (machine.memory_rate) {
    advice.speeds.read_rate = [here = advice.speeds.read_rate, share = *machine.memory_rate / machine.cores] {
      return std::min(here(), share);
    };
  }
  return advice;
}

// Gives a layer the costliest layout of its projections, and leaves those that stay in place as they are.
void add_upgrades(std::vector<Holding>& layers, bool source_stays, const moe::MemoryOutlook& memory,
                  const moe::Speeds& speeds, const LayerOptions& options) {
  std::vector<moe::PlannedWeights> weights;
  std::vector<Holding*> owners;
  for (Holding& layer : layers) {
    if (layer.layout == Layout::in_place && !source_stays) continue;
    for (const moe::GivenProjection& given : moe::projections_of(layer.group->experts)) {
      weights.push_back(
          {given.projection.format, static_cast<double>(moe::weight_bytes({&given, 1}, options)), source_stays});
      owners.push_back(&layer);
    }
  }
  const std::vector<Layout> layouts = moe::choose_layouts(weights, {}, memory, speeds);
  for (std::size_t index = 0; index < layouts.size(); ++index) {
    Holding& layer = *owners[index];
    layer.extra_bytes += moe::extra_bytes(weights[index], layouts[index]);
    if (layouts[index] != Layout::in_place && layer.layout != Layout::widened) layer.layout = layouts[index];
  }
}

// A layout that the user names is given to as many layers as there is room for.
void add_second_copies(std::vector<Holding>& layers, double room) {
  for (Holding& layer : layers) {
    room -= layer.group->bytes();
    if (room < 0) layer.layout = Layout::in_place;
    layer.extra_bytes = room < 0 ? 0 : layer.group->bytes();
  }
}

std::vector<Holding> merged(const std::vector<Holding>& layers) {
  std::vector<Holding> holdings;
  for (const Holding& layer : layers) {
    const auto is_alike = [&](const Holding& each) { return each.group == layer.group && each.layout == layer.layout; };
    const auto alike = std::ranges::find_if(holdings, is_alike);
    Holding& sum = alike != holdings.end() ? *alike : holdings.emplace_back(Holding{layer.group, 0, layer.layout});
    ++sum.layers;
    sum.extra_bytes += layer.extra_bytes;
  }
  return holdings;
}

}  // namespace

std::vector<Holding> find_holdings(const Subject& subject, const Machine& machine, const Fit& fit,
                                   const Backend& backend, const LayerOptions& options) {
  std::vector<Holding> layers;
  for (std::size_t index = 0; index < fit.host_layers.size(); ++index)
    layers.insert(layers.end(), fit.host_layers[index], {&subject.survey.groups[index], 1, options.layout});
  const bool source_stays = fit.runtime_keeps_experts;
  if (options.layout != Layout::automatic) {
    if (source_stays && options.layout != Layout::in_place) add_second_copies(layers, fit.host_spare);
    return merged(layers);
  }

  const moe::LayoutAdvice advice = layout_advice_for(machine, backend);
  moe::MemoryOutlook memory = advice.memory;
  memory.free = machine.ram - fit.host_backbone;
  memory.wanted = fit.host_experts;
  moe::MemoryOutlook so_far = memory;
  for (Holding& layer : layers) {
    const double bytes = layer.group->bytes();
    const bool is_copied = !source_stays && (options.quantize_bits != 0 || moe::has_room_for_copy(so_far, bytes));
    layer.layout = is_copied ? Layout::packed : Layout::in_place;
    if (!is_copied) continue;
    so_far.free -= bytes;
    so_far.wanted -= bytes;
    so_far.copied += bytes;
  }
  add_upgrades(layers, source_stays, memory, advice.speeds, options);
  return merged(layers);
}

}  // namespace hostmoe::advice
