// Packs codes in arrangements that the kernels' own packers do not know. They take the place of
// KernelTable::pack_codes.
#pragma once

#include "kernels/contract.hpp"

namespace hostmoe::checkpoint {

using CodesPacker = void (*)(const kernels::LooseCodes& codes, std::byte* out, kernels::Upcoming upcoming);

// For codes of 2, 3, 5, 6 or 7 bits that follow each other in words, from the lowest bit up and across the words' ends.
// They keep their values, and are held as int3 has them, as nibbles or as bytes.
CodesPacker dense_codes_packer(int bits, int held_bits);

// For blocks of MXFP4 whose nibbles lie in the order of their columns. It packs the scales too.
void pack_ordered_mxfp4(const kernels::LooseCodes& blocks, std::byte* out, kernels::Upcoming upcoming);

}  // namespace hostmoe::checkpoint
