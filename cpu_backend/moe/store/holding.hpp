// Works out, from a layer's description and options, in which format and shape each projection will be held, and how
// much memory that takes. Nothing here reads any weights, so it also serves to plan a layer that is never loaded.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "cpu_backend/moe/store/store.hpp"
#include "hostmoe/options.hpp"

namespace hostmoe::moe {

// A projection as the user describes it, with the sizes that the description leaves to its context.
struct GivenProjection {
  const Projection& projection;
  int experts;
  int rows;
  int columns;
  int row_unit;             // A partition's rows, and a tile's, are a multiple of this.
  bool is_widened = false;  // The automatic layout has chosen that for this one.
};

// Lists gate if there is one, then up, then down.
std::vector<GivenProjection> projections_of(const Experts& experts);

// Describes the one projection of a Matrices, which may later serve a layer as any of the three.
GivenProjection lone_projection(const Projection& projection, int experts, int rows, int columns);

const kernels::FormatInfo& held_format(const GivenProjection& given, const LayerOptions& options);

StoredShape stored_shape(const GivenProjection& given, const LayerOptions& options,
                         std::span<const topology::Partition> partitions);

// The packed size of one expert, even if the options leave it in place. Shared weights do not count.
std::size_t packed_expert_bytes(std::span<const GivenProjection> projections, const LayerOptions& options);

// The new memory that loading these projections will take.
std::size_t weight_bytes(std::span<const GivenProjection> projections, const LayerOptions& options);

// The memory that a load is about to take, in bytes, and what the layer's calls will then need and could use.
struct MemoryNeeds {
  std::size_t weights;
  std::size_t least_workspace = 0;
  std::size_t most_workspace = 0;
};

// Throws Error if the weights and the least workspace would get the process killed. Returns what will be free beside
// the weights, unless that is unknown or not worth asking.
std::optional<std::size_t> check_free_memory(const MemoryNeeds& needs);

}  // namespace hostmoe::moe
