// Describes an engine's layer to the C++ interface.
#pragma once

#include "bench/compare/engine.hpp"
#include "hostmoe/hostmoe.hpp"

namespace hostmoe::bench {

// The experts must lie back to back, and have no scale.
inline Experts experts_of(const EngineLayer& from) {
  const auto describe = [&](const EngineMatrix& matrix) {
    return Projection{find_format(from.format).value(), {matrix.rows, from.experts * matrix.expert_stride}};
  };
  return {from.experts, from.hidden, from.intermediate, describe(from.gate), describe(from.up), describe(from.down)};
}

}  // namespace hostmoe::bench
