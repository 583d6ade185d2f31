#include "kernels/planes/scales.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "kernels/scalar.hpp"

namespace hostmoe::kernels {

float read_scale(const std::byte* from, ScaleType type) {
  switch (type) {
    case ScaleType::f16: return f16_to_float(load<std::uint16_t>(from));
    case ScaleType::bf16: return bf16_to_float(load<std::uint16_t>(from));
    case ScaleType::e8m0: return e8m0_to_float(load<std::uint8_t>(from));
    case ScaleType::e4m3: return e4m3_to_float(load<std::uint8_t>(from));
    case ScaleType::f32: break;
  }
  return load<float>(from);
}

std::vector<float> read_scales(std::span<const std::byte> bytes, ScaleType type) {
  std::vector<float> values(bytes.size() / scale_bytes(type));
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = read_scale(&bytes[i * scale_bytes(type)], type);
  return values;
}

void convert_scales(const KernelTable& table, const std::byte* from, ScaleType from_type, int count, std::byte* to,
                    ScaleType to_type) {
  using enum ScaleType;
  const std::size_t from_width = scale_bytes(from_type);
  const std::size_t to_width = scale_bytes(to_type);
  if (from_type == to_type) return void(std::copy_n(from, count * to_width, to));

  constexpr int kAtOnce = 256;
  std::array<float, kAtOnce> floats;
  std::array<std::uint16_t, kAtOnce> halves;
  for (; count > 0; count -= kAtOnce, from += kAtOnce * from_width, to += kAtOnce * to_width) {
    const int now = std::min(count, kAtOnce);
    if (from_type == e8m0) {
      for (int i = 0; i < now; ++i) floats[i] = read_scale(from + i, e8m0);
    } else if (from_type == e4m3) {
      for (int i = 0; i < now; ++i) floats[i] = read_scale(from + i, e4m3);
    } else if (from_type == f32) {
      std::memcpy(floats.data(), from, now * from_width);
    } else {
      std::memcpy(halves.data(), from, now * from_width);
      (from_type == f16 ? table.from_f16 : table.from_bf16)(halves.data(), now, floats.data());
    }

    if (to_type == f32) {
      std::memcpy(to, floats.data(), now * to_width);
    } else if (to_type == e8m0) {
      for (int i = 0; i < now; ++i) to[i] = static_cast<std::byte>(std::bit_cast<std::uint32_t>(floats[i]) >> 23);
    } else {
      (to_type == f16 ? table.to_f16 : table.to_bf16)(floats.data(), now, halves.data());
      std::memcpy(to, halves.data(), now * to_width);
    }
  }
}

}  // namespace hostmoe::kernels
