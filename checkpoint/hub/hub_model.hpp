// Finds the routed experts among a Hugging Face model's tensors.
#pragma once

#include "checkpoint/hub/files.hpp"
#include "checkpoint/model.hpp"

namespace hostmoe::checkpoint {

std::unique_ptr<Model> hub_model(HubFiles files);

}  // namespace hostmoe::checkpoint
