#pragma once

#include "hostmoe/require_cxx20.hpp"

#include <cstddef>
#include <optional>
#include <span>

#include "hostmoe/batch.hpp"

namespace hostmoe {

/// One of an expert's three matrices.
enum class MatrixKind { gate, up, down };

/// Asks Layer::write_experts for one matrix of one expert, in the encoding of its checkpoint. Each array is dense and
/// row-major, [outputs, inputs], and has the size that Layer::copy_bytes gives. One left unset is not written. That
/// shape holds also where the file is transposed or packs words, as GPTQ and AWQ do.
///
/// Weights that were quantized at the load give the blocks of q8_0 or q4_0. Integer codes from safetensors with groups
/// are unsigned. Biases, and NVFP4's scale for the whole matrix, are in Checkpoint::tensors.
struct MatrixCopy {
  int expert = 0;
  MatrixKind matrix = MatrixKind::gate;

  /// The blocks of a block format, or else the codes alone. Of two 4-bit codes in a byte, the low one comes first.
  std::span<std::byte> codes{};

  /// One for each group of weights that shares one. Without such groups, those of Projection::scales.
  std::span<std::byte> scales{};

  /// A byte for each scale, if the checkpoint has them. It is what is subtracted from a code.
  std::span<std::byte> zero_points{};

  /// Takes one of so many equal shares of the intermediate size: rows of gate and up, and columns of down.
  int shard = 0;
  int shards = 1;

  /// f32, bf16 or f16 converts the scales. By default they have the checkpoint's type, or f32 for Projection::scales.
  std::optional<DType> scale_type{};
};

/// The sizes that a MatrixCopy's arrays must have. That of an array which the encoding lacks is 0.
struct CopyBytes {
  std::size_t codes = 0;
  std::size_t scales = 0;
  std::size_t zero_points = 0;
};

}  // namespace hostmoe
