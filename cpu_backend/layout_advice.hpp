// For a plug-in that plans the layouts itself, because it knows who else reads each tensor.
#pragma once

#include "cpu_backend/moe/layout/plan.hpp"
#include "hostmoe/backend.hpp"

namespace hostmoe::detail {

// The backend must outlive the result.
moe::LayoutAdvice layout_advice_of(const Backend& backend);

}  // namespace hostmoe::detail
