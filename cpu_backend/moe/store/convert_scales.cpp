#include "cpu_backend/moe/store/convert_scales.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "kernels/scalar.hpp"

namespace hostmoe::moe {

void convert_scales(const kernels::KernelTable& table, const std::byte* from, sources::ScaleType from_type, int count,
                    std::byte* to, sources::ScaleType to_type) {
  using enum sources::ScaleType;
  const std::size_t from_width = scale_bytes(from_type);
  const std::size_t to_width = scale_bytes(to_type);
  if (from_type == to_type) return void(std::copy_n(from, count * to_width, to));

  constexpr int kAtOnce = 256;
  std::array<float, kAtOnce> floats;
  std::array<std::uint16_t, kAtOnce> halves;
  for (; count > 0; count -= kAtOnce, from += kAtOnce * from_width, to += kAtOnce * to_width) {
    const int now = std::min(count, kAtOnce);
    const auto* bytes = reinterpret_cast<const std::uint8_t*>(from);
    if (from_type == e8m0) {
      std::transform(bytes, bytes + now, floats.begin(),
                     [](std::uint8_t each) { return kernels::e8m0_to_float(each); });
    } else if (from_type == e4m3) {
      std::transform(bytes, bytes + now, floats.begin(),
                     [](std::uint8_t each) { return kernels::e4m3_to_float(each); });
    } else if (from_type == f32) {
      std::memcpy(floats.data(), from, now * from_width);
    } else {
      std::memcpy(halves.data(), from, now * from_width);
      (from_type == f16 ? table.from_f16 : table.from_bf16)(halves.data(), now, floats.data());
    }

    if (to_type == f32) {
      std::memcpy(to, floats.data(), now * to_width);
    } else if (to_type == e8m0) {
      std::transform(floats.begin(), floats.begin() + now, to,
                     [](float value) { return static_cast<std::byte>(std::bit_cast<std::uint32_t>(value) >> 23); });
    } else {
      (to_type == f16 ? table.to_f16 : table.to_bf16)(floats.data(), now, halves.data());
      std::memcpy(to, halves.data(), now * to_width);
    }
  }
}

}  // namespace hostmoe::moe
