// Names the formats in which a layer would hold its weights.
#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <string>

#include "cpu_backend/moe/store/holding.hpp"

namespace hostmoe::bench {

// One name, or those of gate, up and down with slashes between.
inline std::string formats_of(const Experts& experts, const LayerOptions& options = {}) {
  std::vector<std::string_view> names;
  for (const moe::GivenProjection& given : moe::projections_of(experts)) {
    const std::optional<Format> held = moe::held_format(given, options).public_id();
    names.push_back(format_name(held.value_or(given.projection.format)));
  }
  if (std::ranges::count(names, names[0]) == std::ssize(names)) names.resize(1);
  return fmt::format("{}", fmt::join(names, "/"));
}

}  // namespace hostmoe::bench
