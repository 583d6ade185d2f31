// Decides whether a model's experts are packed in our buffers, or stay in ggml's own.
#pragma once

#include "integrations/llama/ggml.hpp"

namespace hostmoe::llama {

// Whether llama.cpp's loader is asking if this weight may go into its buffer's type. That buffer is empty.
inline bool is_loaders_question(const ggml_tensor& weight) {
  return weight.buffer != nullptr && weight.buffer->size == 0 && weight.buffer->usage == GGML_BACKEND_BUFFER_USAGE_ANY;
}

// True if the user has asked for that layout, or if the model that is being loaded would all but fill the free memory.
bool must_stay_in_place();

// Whether our buffers should have the experts, in place of ggml's.
bool replaces_ggmls_copy();

}  // namespace hostmoe::llama
