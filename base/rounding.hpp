// Whole-number rounding, for sizes that come in panels, slices and cache lines.
#pragma once

#include <cstddef>

namespace hostmoe {

inline constexpr std::size_t kCacheLineBytes = 64;

template <class T>
constexpr T divide_up(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
constexpr T round_up(T value, T multiple) {
  return divide_up(value, multiple) * multiple;
}

}  // namespace hostmoe
