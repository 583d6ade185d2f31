// 32 E4M3 values, and then their scale if they have one.
#pragma once

#include "kernels/formats/layout.hpp"

namespace hostmoe::kernels {

template <class F, int ScaleBytes>
struct Fp8Base {
  static constexpr int kScaleAt = kSliceColumns;
  static constexpr int kBlockColumns = kSliceColumns;
  static constexpr int kBlockBytes = kScaleAt + ScaleBytes;
  static constexpr bool kExactInBf16 = true;

  static void decode(const std::uint8_t* block, float* out) {
    const float scale = F::scale(block);
    for (int i = 0; i < kBlockColumns; ++i) out[i] = e4m3_to_float(block[i]) * scale;
  }

  // Through memory, since moving the bits of whole vectors and converting from a load is a fifth faster.
  template <class Simd>
  HOSTMOE_INLINE static void to_f16(const std::byte* block, std::byte* out) {
    HOSTMOE_UNROLL
    for (int i = 0; i < kPanelRows * kBlockColumns; i += 2 * Simd::kLanes)
      store(out + 2 * i, Simd::small_e4m3_to_f16(block + i));
  }

  template <class Simd>
  HOSTMOE_INLINE static auto column(PackedRows<Simd> rows, int index) {
    return rows.f16(2 * index);
  }

  template <class Simd>
  HOSTMOE_INLINE static auto bf16_pair(PackedRows<Simd> rows, int pair) {
    return Simd::load_small_e4m3_pair(rows.at(pair / 2 * 4, 1), pair % 2);
  }
};

// Its scales, one for each row or matrix, are applied to the products.
struct Fp8Format : Fp8Base<Fp8Format, 0> {
  static constexpr Format kId = Format::fp8;
  static constexpr const char* kName = "fp8";
  static constexpr Field kFields[] = {{1, 32}};

  static float scale(const std::uint8_t* /*block*/) { return 1; }

  template <class Simd>
  HOSTMOE_INLINE static auto factor(PackedRows<Simd> /*rows*/) {
    return typename Simd::F32{} + kE4m3Factor;
  }
};

// A power-of-two scale (E8M0).
struct Mxfp8Format : Fp8Base<Mxfp8Format, 1> {
  static constexpr Format kId = Format::mxfp8;
  static constexpr const char* kName = "mxfp8";
  static constexpr Field kFields[] = {{1, 33}};

  static float scale(const std::uint8_t* block) { return e8m0_to_float(block[kScaleAt]); }

  template <class Simd>
  HOSTMOE_INLINE static auto factor(PackedRows<Simd> rows) {
    const auto exponent = rows.byte(kScaleAt) + kE4m3Shift;
    // NaN beyond the floats, since an activation's limit would hide an infinity.
    return bits_as<typename Simd::F32>(exponent < 255 ? exponent << 23 : 0x7FC00000);
  }
};

// A float scale for a block of whole panels. Kept for each row, it would add an eighth to the weights.
struct Fp8BlockFormat : Fp8Base<Fp8BlockFormat, 4> {
  static constexpr const char* kName = "fp8_block";
  static constexpr Field kFields[] = {{1, 32}};
  static constexpr int kPanelWideBytes = 4;

  static float scale(const std::uint8_t* block) { return load<float>(block + kScaleAt); }

  template <class Simd>
  HOSTMOE_INLINE static auto factor(PackedRows<Simd> rows) {
    return bits_as<typename Simd::F32>(Simd::broadcast(rows.block + kScaleAt * kPanelRows)) * kE4m3Factor;
  }
};

}  // namespace hostmoe::kernels
