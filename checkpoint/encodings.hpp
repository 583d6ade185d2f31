// The encodings that keep codes and scales in separate tensors. Of two 4-bit codes in a byte, the low one comes first.
#pragma once

#include "checkpoint/stored_matrix.hpp"

namespace hostmoe::checkpoint {

Encoding plain_encoding(Format format);
Encoding fp8_block_encoding();
Encoding mxfp8_encoding();
Encoding mxfp4_encoding();
Encoding nvfp4_encoding();

// The smallest forms that hold the matrix's scales and zero points. Their codes are unsigned.
Encoding int4_encoding(const StoredMatrix& matrix);
Encoding grouped_int8_encoding(const StoredMatrix& matrix);

// The same for any number of bits from 2 to 8.
Encoding integer_encoding(const StoredMatrix& matrix, int bits);

// Signed bytes in groups, without zero points.
Encoding signed_int8_encoding(const StoredMatrix& matrix);

// GGUF's blocks of MXFP4, but with their nibbles in order.
Encoding ordered_mxfp4_encoding();

// The encoding must have a write_scales.
sources::Planes planes_of(const StoredMatrix& matrix);

}  // namespace hostmoe::checkpoint
