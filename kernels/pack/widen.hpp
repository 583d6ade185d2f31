// A codebook format (IQ1 to IQ3) stores indices into a table of patterns. Widening looks them up, and writes the panel
// in a form that the usual kernels read. That costs more than multiplying, so all tokens share one pass of it.
#pragma once

#include "kernels/formats/codebook.hpp"

namespace hostmoe::kernels {

template <CodebookFormat F, class Simd>
HOSTMOE_INLINE void widen_rows(PackedRows<Simd> rows, std::byte* __restrict out) {
  using Wide = typename F::Wide;
  const auto place = [&](int offset, int width) { return out + offset * kPanelRows + rows.first_row * width; };
  put_wide_words<F>(rows, [&](int offset, typename Simd::U32 words) { store(place(offset, 4), words); });
  store(place(Wide::kScaleAt, 2),
        __builtin_convertvector(F::scale_bits(rows), Vector<std::uint16_t, 2 * Simd::kLanes>));
}

template <CodebookFormat F, class Simd>
void widen(const std::byte* block, int columns, std::byte* out, const std::byte* upcoming) {
  constexpr int kShare = kPackedBlockBytes<F> / (kPanelRows / Simd::kLanes);
  auto ahead = bits_as<std::uintptr_t>(upcoming);
  for (int column = 0; column < columns; column += F::kBlockColumns) {
    for (int row = 0; row < opaque(kPanelRows); row += Simd::kLanes, ahead += kShare) {
      for (int offset = 0; offset < kShare; offset += kCacheLine) request_line(ahead + offset);
      widen_rows<F, Simd>({block, row}, out);
    }
    block += kPackedBlockBytes<F>;
    out += kPackedBlockBytes<typename F::Wide>;
  }
}

}  // namespace hostmoe::kernels
