// The number types in which checkpoints keep scales, and conversions between them.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "kernels/contract.hpp"

namespace hostmoe::kernels {

enum class ScaleType { f32, f16, bf16, e8m0, e4m3 };

constexpr int scale_bytes(ScaleType type) {
  if (type == ScaleType::f32) return 4;
  return type == ScaleType::f16 || type == ScaleType::bf16 ? 2 : 1;
}

// No array here needs any alignment.
float read_scale(const std::byte* from, ScaleType type);
std::vector<float> read_scales(std::span<const std::byte> bytes, ScaleType type);

// The new type must be f32, f16, bf16 or the one that the scales had in their checkpoint.
void convert_scales(const KernelTable& table, const std::byte* from, ScaleType from_type, int count, std::byte* to,
                    ScaleType to_type);

}  // namespace hostmoe::kernels
