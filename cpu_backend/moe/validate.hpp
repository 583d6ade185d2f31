// Checks what users pass in, before any of it is read. A check that fails throws Error, naming the cause.
#pragma once

#include "hostmoe/batch.hpp"
#include "hostmoe/weights.hpp"
#include "settings/fill_in.hpp"

namespace hostmoe::moe {

void validate(const Experts& experts, const LayerOptions& options);
void validate(const Projection& projection, int count, int outputs, int inputs, const LayerOptions& options);

// What the environment may not do to a load of these experts, or to any Backend::pack, without the program's knowledge.
settings::Obstacles obstacles_of(const Experts& experts);
inline constexpr settings::Obstacles kObstaclesOfPack{"the program may free the rows that it has packed",
                                                      "Matrices::unpack would return the rows in another format"};

// The expert ids are checked later, as they are read.
void validate(const Batch& batch, bool has_router_weights = true);

// The batch must be valid. `inputs` and `outputs` are the widths of its rows.
void check_overlaps(const Batch& batch, bool has_router_weights, int experts, int inputs, int outputs);

}  // namespace hostmoe::moe
