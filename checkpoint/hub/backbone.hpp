#pragma once

#include "checkpoint/backbone.hpp"
#include "checkpoint/hub/dimensions.hpp"

namespace hostmoe::checkpoint {

// Its bytes are those of the tensors if their headers are there, and otherwise an estimate from the settings.
Backbone hub_backbone(const HubFiles& files, const Dimensions& dimensions);

}  // namespace hostmoe::checkpoint
