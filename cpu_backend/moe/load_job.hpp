// Readies the backend for a layer: grows the workspace and packs the weights.
#pragma once

#include "cpu_backend/moe/engine.hpp"
#include "cpu_backend/moe/packed_layer.hpp"

namespace hostmoe::moe {

// Goes through the experts in batches. Between them other calls run, source pages are let go and progress is reported.
void load_weights(Engine& engine, const PackedLayer& layer, const LayerOptions& options);

}  // namespace hostmoe::moe
