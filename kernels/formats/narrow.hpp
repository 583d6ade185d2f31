// Undoes widening, so that a widened layer can give its source's bytes back. That is exact for any bytes, because no
// codebook lists a pattern twice, and every bit of a source's block has a place in the wide one.
//
// Each codebook format has an Inverse here, which names its codebook and puts one slice back. It works on four rows at
// once, in vectors that every CPU has.
#pragma once

#include <algorithm>
#include <array>

#include "kernels/formats/iq1.hpp"
#include "kernels/formats/iq2.hpp"
#include "kernels/formats/iq3.hpp"
#include "kernels/formats/unpack_field.hpp"

namespace hostmoe::kernels::narrowing {

inline constexpr int kRows = 4;
using Words = Vector<std::uint32_t, 4 * kRows>;

// Some rows of a packed wide block.
template <class Wide>
struct WideRows {
  const std::byte* block;
  int first_row;

  [[nodiscard]] HOSTMOE_INLINE Words word(int offset) const {
    return load<Words>(block + offset * kPanelRows + 4 * first_row);
  }

  [[nodiscard]] HOSTMOE_INLINE Words multipliers(int slice) const {
    return word(Wide::kMultipliersAt + slice / 4 * 4) >> slice % 4 * 8 & 0xFF;
  }

  [[nodiscard]] HOSTMOE_INLINE Words scale_bits() const {
    const std::byte* scales = block + Wide::kScaleAt * kPanelRows + 2 * first_row;
    return __builtin_convertvector(load<Vector<std::uint16_t, 2 * kRows>>(scales), Words);
  }
};

// The same rows of the source's block while they are put together, without a leading scale.
template <class F>
struct NarrowRows {
  Words words[F::kBlockBytes / 4] = {};

  // Fills what CodebookBase::element reads.
  template <int Bits>
  HOSTMOE_INLINE void put(int offset, int index, Words value) {
    constexpr int kInWord = 32 / Bits;
    words[offset / 4 + index / kInWord] |= value << index % kInWord * Bits;
  }
};

// Finds a pattern's index by its key, which is its ranks in 16 bits. Few keys name a pattern, so the lines that are
// read fit in L1.
class ReverseCodebook {
 public:
  ReverseCodebook(const auto& codebook, auto key_of) {
    for (std::uint16_t index = 0; const std::uint32_t entry : codebook) indices_[key_of(entry)] = index++;
  }

  // Gives the first key's index in the low half of each word, and the second's in the high half.
  [[nodiscard]] HOSTMOE_INLINE Words find(Words first, Words second) const {
    using Halves = Vector<std::uint16_t, sizeof(Words)>;
    const auto keys = bits_as<Halves>(first | second << 16);
    Halves indices{};
    HOSTMOE_UNROLL
    for (int lane = 0; lane < 2 * kRows; ++lane) indices[lane] = indices_[keys[lane]];
    return bits_as<Words>(indices);
  }

  // Four indices, with a byte for each in both words.
  struct Indices {
    Words low_bytes;
    Words top_bits;
  };

  [[nodiscard]] HOSTMOE_INLINE Indices find(const Several<Words, 4>& keys) const {
    const Words even = find(keys.at[0], keys.at[2]);
    const Words odd = find(keys.at[1], keys.at[3]);
    return {(even & 0x00FF00FF) | (odd << 8 & 0xFF00FF00), (even >> 8 & 0x00FF00FF) | (odd & 0xFF00FF00)};
  }

 private:
  std::array<std::uint16_t, 1 << 16> indices_{};
};

// The low `Bits` of the four bytes, side by side.
template <int Bits>
HOSTMOE_INLINE Words close_up(Words bytes) {
  constexpr std::uint32_t kMask = ((1U << Bits) - 1) * 0x00010001;
  const Words halves = (bytes & kMask) | (bytes >> 8 & kMask) << Bits;
  return (halves & 0xFFFF) | halves >> 16 << 2 * Bits;
}

// An octet's eight signs, from the tops of their columns' nibbles.
HOSTMOE_INLINE Words signs_of(Words octet) {
  const Words apart = octet >> 3 & 0x11111111;
  const Words pairs = apart | apart >> 7;
  return (pairs | pairs >> 14) & 0xFF;
}

// A slice's signs, with a byte for each octet.
HOSTMOE_INLINE Words sign_bytes(const Several<Words, 4>& octets) {
  return signs_of(octets.at[0]) | signs_of(octets.at[1]) << 8 | signs_of(octets.at[2]) << 16 |
         signs_of(octets.at[3]) << 24;
}

// Each family says how a codebook's entry or a wide octet becomes a key, and where a slice's patterns are.

struct Iq1Inverse {
  static constexpr const auto& kCodebook = kIq1Codebook;

  HOSTMOE_INLINE static auto key(auto ranks) { return ranks & 0xFFFF; }

  HOSTMOE_INLINE static auto indices(const ReverseCodebook& reverse, auto wide, int slice) {
    const Words first = wide.word(8 * slice);
    const Words second = wide.word(8 * slice + 4);
    return reverse.find({key(first), first >> 16, key(second), second >> 16});
  }

  // The low bit of each byte says whether that octet is shifted down.
  HOSTMOE_INLINE static Words shifts(auto wide, int slice) {
    const Words bits = wide.word(Iq1WideFormat::kShiftsAt) >> 2 * slice;
    return (bits & 1) | (bits >> 8 & 0x0100) | (bits << 15 & 0x00010000) | (bits << 7 & 0x01000000);
  }
};

struct Iq2Inverse {
  HOSTMOE_INLINE static auto key(auto ranks) { return (ranks & 0x3333) | (ranks >> 14 & 0xCCCC); }

  HOSTMOE_INLINE static Several<Words, 4> octets(auto wide, int slice) {
    return {Iq2WideFormat::octet(wide, slice, 0), Iq2WideFormat::octet(wide, slice, 1),
            Iq2WideFormat::octet(wide, slice, 2), Iq2WideFormat::octet(wide, slice, 3)};
  }

  HOSTMOE_INLINE static auto indices(const ReverseCodebook& reverse, const Several<Words, 4>& all) {
    return reverse.find({key(all.at[0]), key(all.at[1]), key(all.at[2]), key(all.at[3])});
  }
};

struct Iq3Inverse {
  HOSTMOE_INLINE static auto key(auto ranks) { return (ranks & 0x0707) | (ranks >> 12 & 0x7070); }

  HOSTMOE_INLINE static Several<Words, 4> octets(auto wide, int slice) {
    const int at = 16 * slice;
    return {wide.word(at), wide.word(at + 4), wide.word(at + 8), wide.word(at + 12)};
  }

  // An octet has two patterns, so four are half a slice.
  HOSTMOE_INLINE static auto indices(const ReverseCodebook& reverse, const Several<Words, 4>& all, int half) {
    const Words first = all.at[2 * half];
    const Words second = all.at[2 * half + 1];
    return reverse.find({key(first), key(first >> 4), key(second), key(second >> 4)});
  }
};

template <class F>
struct Inverse;

template <>
struct Inverse<Iq1SFormat> : Iq1Inverse {
  using F = Iq1SFormat;

  HOSTMOE_INLINE static void put_slice(const ReverseCodebook& reverse, auto wide, int slice, NarrowRows<F>& out) {
    const auto [low_bytes, top_bits] = indices(reverse, wide, slice);
    out.put<32>(F::kIndicesAt, slice, low_bytes);
    out.put<16>(F::kRestAt, slice,
                close_up<3>(top_bits) | (wide.multipliers(slice) & 7) << 12 | (shifts(wide, slice) & 1) << 15);
  }
};

template <>
struct Inverse<Iq1MFormat> : Iq1Inverse {
  using F = Iq1MFormat;

  HOSTMOE_INLINE static void put_slice(const ReverseCodebook& reverse, auto wide, int slice, NarrowRows<F>& out) {
    const auto [low_bytes, top_bits] = indices(reverse, wide, slice);
    out.put<32>(0, slice, low_bytes);
    out.put<16>(F::kNibblesAt, slice, close_up<4>(top_bits | shifts(wide, slice) << 3));
    const Words both = wide.multipliers(slice);
    out.put<16>(F::kScalesAt, slice / 2, ((both & 7) | (both >> 1 & 0x38)) << slice % 2 * 6);
    if (slice % 2 == 0) out.put<16>(F::kScalesAt, slice / 2, wide.scale_bits() >> 2 * slice << 12 & 0xF000);
  }
};

template <>
struct Inverse<Iq2XxsFormat> : Iq2Inverse {
  using F = Iq2XxsFormat;
  static constexpr const auto& kCodebook = kIq2XxsCodebook;

  HOSTMOE_INLINE static void put_slice(const ReverseCodebook& reverse, auto wide, int slice, NarrowRows<F>& out) {
    const Several<Words, 4> all = octets(wide, slice);
    out.put<32>(F::kIndicesAt, 2 * slice, indices(reverse, all).low_bytes);
    out.put<32>(F::kSignsAt, 2 * slice, close_up<7>(sign_bytes(all)) | wide.multipliers(slice) << 28);
  }
};

template <>
struct Inverse<Iq2XsFormat> : Iq2Inverse {
  using F = Iq2XsFormat;
  static constexpr const auto& kCodebook = kIq2XsCodebook;

  HOSTMOE_INLINE static void put_slice(const ReverseCodebook& reverse, auto wide, int slice, NarrowRows<F>& out) {
    const Several<Words, 4> all = octets(wide, slice);
    HOSTMOE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Words first = all.at[2 * half];
      const Words second = all.at[2 * half + 1];
      const Words signs = (signs_of(first) | signs_of(second) << 16) & 0x007F007F;
      out.put<32>(F::kIndicesAt, 2 * slice + half, reverse.find(key(first), key(second)) | signs << 9);
    }
    out.put<8>(F::kMultipliersAt, slice, wide.multipliers(slice));
  }
};

template <>
struct Inverse<Iq2SFormat> : Iq2Inverse {
  using F = Iq2SFormat;
  static constexpr const auto& kCodebook = kIq2SCodebook;

  HOSTMOE_INLINE static void put_slice(const ReverseCodebook& reverse, auto wide, int slice, NarrowRows<F>& out) {
    const Several<Words, 4> all = octets(wide, slice);
    const auto [low_bytes, top_bits] = indices(reverse, all);
    out.put<32>(F::kIndicesAt, slice, low_bytes);
    out.put<32>(F::kSignsAt, slice, sign_bytes(all));
    out.put<8>(F::kTopBitsAt, slice, close_up<2>(top_bits));
    out.put<8>(F::kMultipliersAt, slice, wide.multipliers(slice));
  }
};

template <>
struct Inverse<Iq3XxsFormat> : Iq3Inverse {
  using F = Iq3XxsFormat;
  static constexpr const auto& kCodebook = kIq3XxsCodebook;

  HOSTMOE_INLINE static void put_slice(const ReverseCodebook& reverse, auto wide, int slice, NarrowRows<F>& out) {
    const Several<Words, 4> all = octets(wide, slice);
    HOSTMOE_UNROLL
    for (int half = 0; half < 2; ++half)
      out.put<32>(F::kIndicesAt, 2 * slice + half, indices(reverse, all, half).low_bytes);
    out.put<32>(F::kSignsAt, slice, close_up<7>(sign_bytes(all)) | wide.multipliers(slice) << 28);
  }
};

template <>
struct Inverse<Iq3SFormat> : Iq3Inverse {
  using F = Iq3SFormat;
  static constexpr const auto& kCodebook = kIq3SCodebook;

  HOSTMOE_INLINE static void put_slice(const ReverseCodebook& reverse, auto wide, int slice, NarrowRows<F>& out) {
    const Several<Words, 4> all = octets(wide, slice);
    HOSTMOE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const auto [low_bytes, top_bits] = indices(reverse, all, half);
      out.put<32>(F::kIndicesAt, 2 * slice + half, low_bytes);
      out.put<4>(F::kNinthBitsAt, 2 * slice + half, close_up<1>(top_bits));
    }
    out.put<32>(F::kSignsAt, slice, sign_bytes(all));
    out.put<4>(F::kMultipliersAt, slice, wide.multipliers(slice));
  }
};

template <CodebookFormat F>
void narrow_blocks(const std::byte* wide, int blocks, std::byte* out) {
  using Wide = typename F::Wide;
  constexpr int kWordsAt = F::kBlockBytes % 4;  // They follow the scale, unless the format scatters that among them.
  // It is built on first use, since most programs never ask for their weights back.
  static const ReverseCodebook reverse(Inverse<F>::kCodebook, [](auto entry) { return Inverse<F>::key(entry); });
  for (int block = 0; block < blocks; ++block, wide += kPackedBlockBytes<Wide>, out += kPackedBlockBytes<F>) {
    request_ahead(wide, kPackedBlockBytes<Wide>);
    std::copy_n(wide + Wide::kScaleAt * kPanelRows, kWordsAt * kPanelRows, out);
    for (int row = 0; row < opaque(kPanelRows); row += kRows) {
      NarrowRows<F> rows;
      HOSTMOE_UNROLL
      for (int slice = 0; slice < kBlockSlices<F>; ++slice)
        Inverse<F>::put_slice(reverse, WideRows<Wide>{wide, row}, slice, rows);
      HOSTMOE_UNROLL
      for (int word = 0; word < F::kBlockBytes / 4; ++word)
        store(out + (kWordsAt + 4 * word) * kPanelRows + 4 * row, rows.words[word]);
    }
  }
}

}  // namespace hostmoe::kernels::narrowing
