#pragma once

namespace hostmoe::kernels {

// How a tile fills the registers.
struct TileShape {
  int vectors;        // of rows that share a broadcast of an input; a part of a panel, or several panels
  int tokens;         // that share a load of weights
  int direct_tokens;  // up to this many, decoding one panel in registers beats staging it
};

}  // namespace hostmoe::kernels
