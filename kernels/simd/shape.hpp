#pragma once

namespace hostmoe::kernels {

// How a kernel fills the registers.
struct RegisterShape {
  int vectors;        // of rows that share a broadcast of an input; a part of a panel, or several panels
  int tokens;         // that share a load of weights
  int direct_tokens;  // that share the decoding of a panel in registers
  int direct_passes;  // up to this many over a panel beat decoding it once into memory
};

}  // namespace hostmoe::kernels
