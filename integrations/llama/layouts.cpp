#include "integrations/llama/layouts.hpp"

#include <fmt/ranges.h>

#include <cmath>
#include <vector>

#include "cpu_backend/plugin_support.hpp"
#include "integrations/llama/loader.hpp"
#include "integrations/llama/pages.hpp"
#include "settings/environment.hpp"
#include "topology/free_memory.hpp"

namespace hostmoe::llama {

Layouts::Layouts(const Backend& backend) : advice_(detail::layout_advice_of(backend)) {}

// A copy that replaces ggml's frees as much memory as it takes, unless the system could have freed those pages anyway.
Layout Layouts::choose(const TensorFacts& tensor) const {
  const std::optional<std::uint64_t> free = topology::read_free_memory();
  if (!free) return tensor.weights.source_stays ? Layout::in_place : Layout::packed;
  moe::MemoryOutlook memory = advice_.memory;
  memory.free = static_cast<double>(*free);
  memory.addresses = topology::read_free_addresses();
  if (tensor.is_in_page_cache) memory.wanted = static_cast<double>(GgmlPages::mapped_bytes_in_use());
  {
    const std::lock_guard lock(mutex_);
    memory.copied = copied_;
    memory.extra = extra_;
  }
  const bool takes_room = tensor.is_in_page_cache || std::isfinite(memory.addresses);
  const bool may_not_fit = takes_room && settings::read("HOSTMOE_CHECK_MEMORY") != "0";
  if (may_not_fit && !moe::has_room_for_copy(memory, tensor.weights.bytes)) return Layout::in_place;
  return moe::choose_layouts({&tensor.weights, 1}, experts_to_come(), memory, advice_.speeds).front();
}

std::shared_ptr<const void> Layouts::enter(const TensorFacts& tensor, Layout layout, const std::string& how) {
  const double extra = std::round(moe::extra_bytes(tensor.weights, layout));
  const bool replaces_cache = layout != Layout::in_place && tensor.is_in_page_cache && !tensor.weights.source_stays;
  const auto add = [this, how, extra, replaces_cache, bytes = tensor.weights.bytes](double sign) {
    const std::lock_guard lock(mutex_);
    bytes_by_way_[how] += sign * bytes;
    if (bytes_by_way_[how] == 0) bytes_by_way_.erase(how);
    copied_ += sign * (extra + (replaces_cache ? bytes : 0));
    extra_ += sign * extra;
  };
  add(1);
  return {nullptr, [add](const void* /*nothing*/) { add(-1); }};
}

Layouts::Summary Layouts::summary() const {
  const std::lock_guard lock(mutex_);
  double total = 0;
  for (const auto& entry : bytes_by_way_) total += entry.second;
  std::vector<std::string> ways;
  for (const auto& [how, bytes] : bytes_by_way_)
    ways.push_back(bytes == total ? how : fmt::format("{:.0f}% {}", 100 * bytes / total, how));
  const std::string cost = extra_ > 0 ? fmt::format(", for {:.0f} MB more", std::ceil(extra_ / 1e6)) : "";
  return {fmt::format("{}{}", fmt::join(ways, " and "), cost), ways.size() > 1 || extra_ > 0};
}

}  // namespace hostmoe::llama
