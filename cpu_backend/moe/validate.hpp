// Checks what users pass in, before any of it is read. Each function throws Error, naming the cause.
#pragma once

#include "hostmoe/batch.hpp"
#include "hostmoe/layer.hpp"

namespace hostmoe::moe {

void validate(const Experts& experts, const LayerOptions& options);
void validate(const Projection& projection, int count, int outputs, int inputs, const LayerOptions& options);

// The expert ids are checked later, as they are read.
void validate(const Batch& batch, bool has_router_weights = true);

// The batch must be valid. `inputs` and `outputs` are the widths of its rows.
void check_overlaps(const Batch& batch, bool has_router_weights, int experts, int inputs, int outputs);

}  // namespace hostmoe::moe
