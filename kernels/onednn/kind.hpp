// The operands on which oneDNN's matmul can serve as a Multiplier. It runs on the calling thread alone.
#pragma once

#include <memory>

#include "kernels/multiplier.hpp"

namespace hostmoe::kernels {

enum class Operands {
  floats,        // weights of any format, decoded
  decoded_bf16,  // the same, rounded to bf16
  packed_bf16,   // bf16 panels as they are
  packed_int8,   // int8 panels as they are; activations as the two bytes of 16-bit integers
};

// Building a primitive takes too long for a call, so an object serves the projections of one kind.
struct OneDnnKind {
  Operands operands = Operands::floats;
  int columns = 0;  // with floats, any

  [[nodiscard]] bool takes_bf16() const {
    return operands == Operands::decoded_bf16 || operands == Operands::packed_bf16;
  }

  bool operator==(const OneDnnKind&) const = default;
};

// Builds every primitive that a product can need, and buffers for that many threads. Throws Error.
std::unique_ptr<Multiplier> make_onednn_multiplier(const KernelTable& table, OneDnnKind kind, int threads);

// It makes one of these two. The second is for all operands but floats, and needs a table with MatmulKernels.
std::unique_ptr<Multiplier> make_float_matmul(int threads);
std::unique_ptr<Multiplier> make_narrow_matmul(const KernelTable& table, OneDnnKind kind, int threads);
bool has_narrow_matmul(OneDnnKind kind);

}  // namespace hostmoe::kernels
