#include "cpu_backend/moe/layout/plan.hpp"

#include <algorithm>
#include <cmath>

#include "kernels/registry.hpp"

namespace hostmoe::moe {
namespace {

// The runtime keeps this share of the memory that was free before the first copy. Unlike the pages of a file, a copy
// cannot make way when the runtime grows.
constexpr double kRuntimesShare = 0.1;

// A small model's runtime needs more than that share, for a long prompt's buffers.
constexpr double kRuntimesBytes = 512 << 20;

double free_at_first(const MemoryOutlook& memory) { return memory.free + memory.ranks * memory.copied; }

// A copy takes addresses even where it replaces its source, which stays mapped.
double spare_addresses(const MemoryOutlook& memory, double bytes) {
  return memory.addresses - std::max(memory.is_guess ? 0 : memory.wanted, bytes) - kRuntimesBytes;
}

double extra_left(const MemoryOutlook& memory) {
  const double spare = memory.free - memory.ranks * memory.wanted - kRuntimesShare * free_at_first(memory);
  if (memory.budget) return std::min(*memory.budget - memory.extra, memory.is_guess ? memory.free / 2 : spare);
  const double half = (spare + memory.extra - kRuntimesBytes) / 2 / memory.ranks;
  // So little hardly decides whether a model fits, and it is all that a benchmark of one layer needs.
  constexpr double kShareDespiteGuess = 1.0 / 32;
  const double least = memory.is_guess ? kShareDespiteGuess * (memory.free - kRuntimesBytes) / memory.ranks : 0;
  return std::max(half, least) - memory.extra;
}

double bytes_for_a_weight(Format format, Layout layout) {
  const kernels::FormatInfo& source = kernels::format_info(format);
  const kernels::FormatInfo& held = layout == Layout::widened ? source.wide() : source;
  return static_cast<double>(held.packed_block_bytes) / (kernels::kPanelRows * held.block_columns);
}

bool can_widen(Format format) { return &kernels::format_info(format).wide() != &kernels::format_info(format); }

Layout cheapest_layout(const PlannedWeights& weights) {
  return weights.source_stays ? Layout::in_place : Layout::packed;
}

// A layout that is faster than the cheapest one.
struct Upgrade {
  Layout layout;
  double seconds_saved_by_a_byte;
};

// Reading and arithmetic overlap, but less well the nearer their times are to each other. The root of the sum of their
// squares fits measured calls better than the larger of the two does.
std::optional<Upgrade> upgrade_of(const PlannedWeights& weights, const Speeds& speeds) {
  if (!weights.source_stays && !can_widen(weights.format)) return std::nullopt;
  const auto seconds = [&](Layout layout) {
    return std::hypot(speeds.arithmetic_seconds(weights.format, layout),
                      bytes_for_a_weight(weights.format, layout) / speeds.read_rate());
  };
  constexpr double kLeastGainOfSecondCopy = 1.5;
  // Prompts gain from widening on any machine, so it is enough that a single token does not lose. The estimate is
  // too kind to packed codebooks, whose look-ups take turns with the products and so overlap the reading less.
  constexpr double kCodebookMargin = 1.08;
  const bool widens = can_widen(weights.format) && seconds(Layout::widened) < kCodebookMargin * seconds(Layout::packed);
  const Layout best = widens ? Layout::widened : Layout::packed;
  const double before = seconds(cheapest_layout(weights));
  if (weights.source_stays ? before < kLeastGainOfSecondCopy * seconds(best) : !widens) return std::nullopt;
  const PlannedWeights one{weights.format, bytes_for_a_weight(weights.format, Layout::packed), weights.source_stays};
  return Upgrade{best, (before - seconds(best)) / extra_bytes(one, best)};
}

}  // namespace

// A model that exceeds the memory is read from disk through the page cache, which keeps the experts in demand. A copy
// keeps the others too, and so would cost more reads than it saves time.
bool has_room_for_copy(const MemoryOutlook& memory, double bytes) {
  const double all = free_at_first(memory);
  const double reserve = std::max(kRuntimesShare * all, std::min(kRuntimesBytes, (memory.wanted + memory.copied) / 4));
  if (spare_addresses(memory, bytes) < 0) return false;
  if (memory.wanted <= memory.free - reserve) return true;
  return (memory.wanted <= memory.free || memory.is_guess) && memory.ranks * (memory.copied + bytes) <= all / 2;
}

std::vector<Layout> choose_layouts(std::span<const PlannedWeights> now, std::span<const PlannedWeights> later,
                                   const MemoryOutlook& memory, const Speeds& speeds) {
  std::vector<Layout> layouts(now.size());
  std::ranges::transform(now, layouts.begin(), cheapest_layout);
  double left = std::min(extra_left(memory), spare_addresses(memory, 0) / 2);
  if (left <= 0 || 2 * memory.scratch > memory.free) return layouts;

  std::vector<std::pair<Upgrade, std::size_t>> upgrades;
  for (std::size_t index = 0; index < now.size(); ++index) {
    if (now[index].bytes == 0) continue;
    if (const std::optional<Upgrade> upgrade = upgrade_of(now[index], speeds)) upgrades.emplace_back(*upgrade, index);
  }
  std::ranges::stable_sort(upgrades, std::greater(),
                           [](const auto& each) { return each.first.seconds_saved_by_a_byte; });
  for (const auto& [upgrade, index] : upgrades) {
    double kept_back = 0;
    for (const PlannedWeights& other : later) {
      const std::optional<Upgrade> rival = upgrade_of(other, speeds);
      if (rival && rival->seconds_saved_by_a_byte > upgrade.seconds_saved_by_a_byte)
        kept_back += extra_bytes(other, rival->layout);
    }
    const double cost = extra_bytes(now[index], upgrade.layout);
    if (cost + kept_back > left) continue;
    left -= cost;
    layouts[index] = upgrade.layout;
  }
  return layouts;
}

double extra_bytes(const PlannedWeights& weights, Layout layout) {
  if (layout == Layout::in_place) return 0;
  const double growth = bytes_for_a_weight(weights.format, layout) / bytes_for_a_weight(weights.format, Layout::packed);
  return weights.bytes * (weights.source_stays ? growth : growth - 1);
}

}  // namespace hostmoe::moe
