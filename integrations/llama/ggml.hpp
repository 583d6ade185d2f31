// ggml's headers, from the tree that the build was given. Two of them are not installed with it.
#pragma once

#include <ggml-backend-impl.h>
#include <ggml-cpp.h>
#include <ggml-impl.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string_view>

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

// Each value of its result takes one value of each source.
inline bool is_elementwise(const ggml_tensor& node) {
  constexpr ggml_op kOperations[] = {GGML_OP_ADD, GGML_OP_ADD_ID, GGML_OP_CLAMP, GGML_OP_DIV, GGML_OP_GLU,
                                     GGML_OP_LOG, GGML_OP_MUL,    GGML_OP_SCALE, GGML_OP_SQR, GGML_OP_UNARY};
  return std::ranges::count(kOperations, node.op) > 0;
}

inline bool has_float_rows(const ggml_tensor& tensor) {
  return tensor.type == GGML_TYPE_F32 && tensor.nb[0] == sizeof(float);
}

// A LoRA's tensors have these names too, with a further ending.
inline bool is_models_experts(const ggml_tensor& tensor) {
  return std::string_view(tensor.name).ends_with("exps.weight");
}

}  // namespace hostmoe::llama
