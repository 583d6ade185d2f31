// Reads and writes the arrays of a Batch, whatever their element types.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "hostmoe/batch.hpp"
#include "kernels/contract.hpp"

namespace hostmoe::moe {

constexpr bool is_float(DType type) { return type == DType::f32 || type == DType::bf16 || type == DType::f16; }
constexpr bool is_integer(DType type) { return type == DType::i32 || type == DType::i64; }

constexpr std::size_t element_bytes(DType type) {
  if (type == DType::bf16 || type == DType::f16) return 2;
  return type == DType::i64 ? 8 : 4;
}

inline std::int64_t read_integer(Input array, std::int64_t index) {
  return array.type == DType::i32 ? static_cast<const std::int32_t*>(array.data)[index]
                                  : static_cast<const std::int64_t*>(array.data)[index];
}

inline void read_floats(const kernels::KernelTable& kernels, Input array, std::int64_t first, int count, float* out) {
  if (array.type == DType::f32) {
    std::copy_n(static_cast<const float*>(array.data) + first, count, out);
  } else {
    const auto widen = array.type == DType::f16 ? kernels.from_f16 : kernels.from_bf16;
    widen(static_cast<const std::uint16_t*>(array.data) + first, count, out);
  }
}

inline void write_floats(const kernels::KernelTable& kernels, const float* values, int count, Output array,
                         std::int64_t first) {
  if (array.type == DType::f32) {
    std::copy_n(values, count, static_cast<float*>(array.data) + first);
  } else {
    const auto narrow = array.type == DType::f16 ? kernels.to_f16 : kernels.to_bf16;
    narrow(values, count, static_cast<std::uint16_t*>(array.data) + first);
  }
}

}  // namespace hostmoe::moe
