// A layer's experts as a folder's settings state them, while its weights are absent.
#pragma once

#include "checkpoint/hub/dimensions.hpp"

namespace hostmoe::checkpoint {

// The result has the sizes and formats that a load would hold, but no bytes, so it must never be loaded. Throws Error
// if a size is not stated.
Experts stated_experts(const HubFiles& files, const Dimensions& dimensions, int layer,
                       const std::shared_ptr<LayerStorage>& storage);

}  // namespace hostmoe::checkpoint
