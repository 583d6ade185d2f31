// Multiplies some rows of one expert by a group's tokens, whatever the layout and whoever has the kernel.
#pragma once

#include "cpu_backend/moe/packed_layer.hpp"
#include "cpu_backend/moe/workspace.hpp"
#include "cpu_backend/runtime/job.hpp"

namespace hostmoe::moe {

class Products {
 public:
  Products(const kernels::KernelTable& kernels, Workspace& workspace, const PackedLayer& layer)
      : kernels_(kernels), workspace_(workspace), layer_(layer) {}

  // Scales and bias included. `upcoming` is what the thread reads next, or null.
  void multiply(const PackedProjection& projection, runtime::TileId tile, const RouteGroup& group, RowRange rows,
                float* sums, const std::byte* upcoming) const;

 private:
  void finish(const PackedProjection& projection, const RouteGroup& group, RowRange rows, float* sums) const;

  const kernels::KernelTable& kernels_;
  Workspace& workspace_;
  const PackedLayer& layer_;
};

}  // namespace hostmoe::moe
