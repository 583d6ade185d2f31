// Which operations the plug-in takes. ggml's scheduler hands a backend every neighbouring node that it says it can run,
// so we take only products with our weights and the steps that lead from those to a layer's sum.
#pragma once

#include "integrations/llama/ggml.hpp"

namespace hostmoe::llama {

bool supports(const ggml_tensor& node);

}  // namespace hostmoe::llama
