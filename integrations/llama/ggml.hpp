// ggml's headers, from the tree that the build was given. Two of them are not installed with it.
#pragma once

#include <ggml-backend-impl.h>
#include <ggml-impl.h>

#include <cstddef>
#include <cstdint>

namespace hostmoe::llama {

// The element, or the row, at these indexes.
template <class T>
T* element(const ggml_tensor& tensor, std::int64_t i0, std::int64_t i1, std::int64_t i2 = 0) {
  return reinterpret_cast<T*>(static_cast<std::byte*>(tensor.data) + i0 * tensor.nb[0] + i1 * tensor.nb[1] +
                              i2 * tensor.nb[2]);
}

// The tensor itself, unless it is a view.
inline const ggml_tensor& owner_of(const ggml_tensor* tensor) {
  return tensor->view_src != nullptr ? *tensor->view_src : *tensor;
}

// Views and the like.
inline bool computes_nothing(const ggml_tensor& node) { return ggml_op_is_empty(node.op) || ggml_is_empty(&node); }

}  // namespace hostmoe::llama
