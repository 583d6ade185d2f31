// How a matrix that came as separate codes, scales and zero points lies in the blocks that now hold it.
#pragma once

#include <optional>

#include "kernels/contract.hpp"

namespace hostmoe::sources {

enum class ScaleType { f32, f16, bf16, e8m0, e4m3 };

constexpr int scale_bytes(ScaleType type) {
  if (type == ScaleType::f32) return 4;
  return type == ScaleType::f16 || type == ScaleType::bf16 ? 2 : 1;
}

struct Planes {
  int bits;       // Each code has so many.
  int held_bits;  // A block may give it more.
  kernels::Recoding recoding;

  // So many rows and columns share a scale.
  int group_rows;
  int group_columns;

  ScaleType scale_type;  // This is the checkpoint's.
  ScaleType held_scale_type;

  // These are offsets in one row's block.
  int codes_at;
  int scale_at = 0;
  std::optional<int> zero_point_at{};
};

}  // namespace hostmoe::sources
