// Quantizes a panel of float weights to Q8_0 or Q4_0, when a load asks for that. Each lane of a vector works on one
// row, so the result is a packed panel already.
#pragma once

#include "kernels/formats/q4_q5.hpp"
#include "kernels/formats/q8_0.hpp"

namespace hostmoe::kernels {

// A vector of rows of one block. Nothing is fused, so every instruction set gives the same bytes.
template <class Simd>
class WeightRounder {
  using F32 = typename Simd::F32;
  using I32 = typename Simd::I32;
  using U32 = typename Simd::U32;

 public:
  HOSTMOE_INLINE WeightRounder(const float* values, std::byte* block, int first_row)
      : values_(values + first_row), block_(block), first_row_(first_row) {}

  HOSTMOE_INLINE void write_q8_0() const {
    const F32 inverse = inverse_of(write_scale(extreme() / 127.0F));
    for (int step = 0; step < kSliceSteps; ++step)
      write_word(Q80Format::kCodesAt + 4 * step, four_codes(step, inverse, -127, 127, 0));
  }

  // The extreme value goes near -8, the one code without a positive twin. Of the targets tried, the one whose codes fit
  // best wins, with the scale of least squares. On normal weights that errs 8.2%, against 8.6% for plain rounding.
  HOSTMOE_INLINE void write_q4_0() const {
    constexpr float kTargets[] = {-8.0F, -7.6F, -8.4F};
    const F32 largest = extreme();
    F32 scale = largest / kTargets[0];
    F32 best_fit{};
    for (const float target : kTargets) {
      const F32 inverse = inverse_of(largest / target);
      F32 products{};
      F32 squares{};
      for (int column = 0; column < kSliceColumns; ++column) {
        const F32 rounded = code(column, inverse, -8, 7);
        products += rounded * value(column);
        squares += rounded * rounded;
      }
      const F32 fit = products * products / squares;
      scale = fit > best_fit ? products / squares : scale;
      best_fit = fit > best_fit ? fit : best_fit;
    }
    const F32 inverse = inverse_of(write_scale(scale));
    for (int step = 0; step < kSliceSteps / 2; ++step) {
      write_word(Q40Format::kCodesAt + 4 * step,
                 four_codes(step, inverse, -8, 7, 8) | four_codes(step + 4, inverse, -8, 7, 8) << 4);
    }
  }

 private:
  [[nodiscard]] HOSTMOE_INLINE F32 value(int column) const { return load<F32>(values_ + column * kPanelRows); }

  // The value of the largest magnitude. Compared as integers, NaN is the largest, and so becomes the scale.
  [[nodiscard]] HOSTMOE_INLINE F32 extreme() const {
    U32 sign_last{};
    for (int column = 0; column < kSliceColumns; ++column) {
      const auto bits = bits_as<U32>(value(column));
      const U32 turned = bits << 1 | bits >> 31;
      sign_last = turned > sign_last ? turned : sign_last;
    }
    return bits_as<F32>(sign_last >> 1 | sign_last << 31);
  }

  HOSTMOE_INLINE static F32 inverse_of(F32 scale) { return scale != 0 ? 1.0F / scale : F32{}; }

  [[nodiscard]] HOSTMOE_INLINE F32 code(int column, F32 inverse, float lowest, float highest) const {
    F32 scaled = value(column) * inverse;
    scaled = scaled > lowest ? scaled : lowest;
    scaled = scaled < highest ? scaled : highest;
    return scaled + kRoundingShift - kRoundingShift;
  }

  [[nodiscard]] HOSTMOE_INLINE U32 four_codes(int step, F32 inverse, float lowest, float highest,
                                              int zero_point) const {
    U32 bytes{};
    HOSTMOE_UNROLL
    for (int i = 0; i < kStepColumns; ++i) {
      bytes |= bits_as<U32>((__builtin_convertvector(code(step * kStepColumns + i, inverse, lowest, highest), I32) +
                             zero_point) &
                            0xFF)
               << 8 * i;
    }
    return bytes;
  }

  // Returns the scale as fp16 has rounded it.
  [[nodiscard]] HOSTMOE_INLINE F32 write_scale(F32 scale) const {
    auto* halves = reinterpret_cast<std::uint16_t*>(block_) + first_row_;
    Simd::store_f16(halves, scale);
    return Simd::load_f16(halves);
  }

  HOSTMOE_INLINE void write_word(int offset, U32 words) const {
    store(block_ + offset * kPanelRows + 4 * first_row_, words);
  }

  const float* values_;
  std::byte* block_;
  int first_row_;
};

template <class Simd>
void round_weights(const float* values, int columns, Format format, std::byte* block) {
  for (int column = 0; column < columns; column += kSliceColumns) {
    for (int row = 0; row < kPanelRows; row += Simd::kLanes) {
      const WeightRounder<Simd> rounder(values + column * kPanelRows, block, row);
      format == Format::q8_0 ? rounder.write_q8_0() : rounder.write_q4_0();
    }
    block += format == Format::q8_0 ? kPackedBlockBytes<Q80Format> : kPackedBlockBytes<Q40Format>;
  }
}

}  // namespace hostmoe::kernels
