// Packs codes in the rarer arrangements, which KernelTable::pack_codes does not know.
#pragma once

#include "kernels/planes/encodings.hpp"

namespace hostmoe::kernels {

// For codes of 2, 3, 5, 6 or 7 bits that follow each other in words, from the lowest bit up and across the words' ends.
// They keep their values, and are held as int3 has them, as nibbles or as bytes.
CodesPacker dense_codes_packer(int bits, int held_bits);

// For blocks of MXFP4 whose nibbles lie in the order of their columns. It packs the scales too.
void pack_ordered_mxfp4(const LooseCodes& blocks, std::byte* out, Upcoming upcoming);

}  // namespace hostmoe::kernels
