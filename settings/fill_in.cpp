#include "settings/fill_in.hpp"

#include <fmt/format.h>

#include <utility>

#include "settings/environment.hpp"

namespace hostmoe::settings {
namespace {

template <class T>
void fill(T& option, std::string_view name, std::vector<std::string>& notes, const char* obstacle = nullptr) {
  const std::optional<std::string> text = read(name);
  if (!text) return;
  if (obstacle != nullptr && parse<T>(*text) != option)
    return notes.push_back(fmt::format("a load has passed over {}={}, since {}", name, *text, obstacle));
  option = parse<T>(*text);
  notes.push_back(fmt::format("the environment has {}={}", name, *text));
}

}  // namespace

Filled<BackendOptions> fill_in(const BackendOptions& given) {
  Filled<BackendOptions> filled{given};
  auto& [options, notes] = filled;
  if (given.threads == 0) fill(options.threads, "HOSTMOE_THREADS", notes);
  // The two lists narrow each other, so one from the environment could take CPUs away from an explicit one.
  if (given.cpus.empty() && given.nodes.empty()) {
    fill(options.cpus, "HOSTMOE_CPUS", notes);
    fill(options.nodes, "HOSTMOE_NODES", notes);
  }
  if (given.huge_pages) fill(options.huge_pages, "HOSTMOE_HUGE_PAGES", notes);
  if (!given.layout_budget && read("HOSTMOE_LAYOUT_BUDGET"))
    fill(options.layout_budget.emplace(), "HOSTMOE_LAYOUT_BUDGET", notes);
  if (!given.look_ahead && read("HOSTMOE_LOOK_AHEAD")) fill(options.look_ahead.emplace(), "HOSTMOE_LOOK_AHEAD", notes);
  if (given.handoff == Handoff::automatic) fill(options.handoff, "HOSTMOE_HANDOFF", notes);
  return filled;
}

Filled<LayerOptions> fill_in(const LayerOptions& given, Obstacles obstacles) {
  Filled<LayerOptions> filled{given};
  auto& [options, notes] = filled;
  const FromEnvironment may = std::exchange(options.from_environment, FromEnvironment::nothing());
  if (may.precise && !given.precise) fill(options.precise, "HOSTMOE_PRECISE", notes);
  if (may.kernels && given.kernels == Kernels::automatic) fill(options.kernels, "HOSTMOE_KERNELS", notes);
  if (given.check_memory) fill(options.check_memory, "HOSTMOE_CHECK_MEMORY", notes);

  // Quantizing makes a copy, so it excludes staying in place. If the environment asks for both, the layout wins,
  // because the copy may not fit the memory.
  if (given.quantize_bits != 0) obstacles.to_in_place = "its weights are quantized";
  if (may.layout && given.layout == Layout::automatic) {
    const bool asks_in_place = read_as<Layout>("HOSTMOE_LAYOUT") == Layout::in_place;
    fill(options.layout, "HOSTMOE_LAYOUT", notes, asks_in_place ? obstacles.to_in_place : nullptr);
  }
  if (options.layout == Layout::in_place) obstacles.to_quantizing = "its weights stay in place";
  if (may.quantize_bits && given.quantize_bits == 0)
    fill(options.quantize_bits, "HOSTMOE_QUANTIZE", notes, obstacles.to_quantizing);
  return filled;
}

}  // namespace hostmoe::settings
