// Looks up a codebook's entries with one load for each lane, on x86 from SSE4.1 up.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/compiler.hpp"
#include "kernels/scalar.hpp"

namespace hostmoe::kernels {

using FourLanes = long long __attribute__((vector_size(16)));

// The first lane's load clears the others. Mixing AVX's encoding with the older one is slow on Intel's cores.
template <int Lane>
HOSTMOE_INLINE void load_lane(FourLanes& lanes, const std::uint32_t& word) {
#ifdef __AVX__
  if constexpr (Lane == 0) asm volatile("vmovd %1, %0" : "=x"(lanes) : "m"(word));
  if constexpr (Lane > 0) asm volatile("vpinsrd %2, %1, %0, %0" : "+x"(lanes) : "m"(word), "n"(Lane));
#else
  if constexpr (Lane == 0) asm volatile("movd %1, %0" : "=x"(lanes) : "m"(word));
  if constexpr (Lane > 0) asm volatile("pinsrd %2, %1, %0" : "+x"(lanes) : "m"(word), "n"(Lane));
#endif
}

// Each of the four words is two or four indices. Loads are what limits this, so a word is loaded once and taken apart
// in a register.
template <const auto& Table, int Fields, int Lane = 0>
HOSTMOE_INLINE Several<FourLanes, Fields> gather_four_lanes(const std::byte* words,
                                                            Several<FourLanes, Fields> entries = {}) {
  std::uint64_t word = load<std::uint32_t>(words + 4 * Lane);
  HOSTMOE_UNROLL
  for (int i = 0; i < Fields; ++i) {
    std::uint64_t index = 0;
    if (i == Fields / 2) word = opaque(word >> 16);
    if (Fields == 4 && i % 2 == 1) {
      asm("movzbl %h1, %k0" : "=R"(index) : "Q"(word));  // GCC would extend the result a second time.
    } else {
      index = Fields == 4 ? word & 0xFF : i == 0 ? word & 0xFFFF : word;
    }
    load_lane<Lane>(entries.at[i], Table[index]);
  }
  if constexpr (Lane < 3) return gather_four_lanes<Table, Fields, Lane + 1>(words, entries);
  return entries;
}

}  // namespace hostmoe::kernels
