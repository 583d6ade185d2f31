#include "integrations/llama/support.hpp"

#include <algorithm>
#include <string_view>

#include "integrations/llama/buffer.hpp"
#include "integrations/llama/buffer_choice.hpp"

namespace hostmoe::llama {
namespace {

// The longest activation that llama.cpp spells out has six steps, between a scale, a LoRA's sum, a bias and a
// rescaling.
constexpr int kMostSteps = 10;

bool is_our_product(const ggml_tensor& node) {
  return node.op == GGML_OP_MUL_MAT_ID && is_ours(*node.src[0]) && Weights::can_pack(*node.src[0]) &&
         has_float_rows(*node.src[1]);
}

// Whether it has a row for each slot, made elementwise from one of our products.
bool follows_product(const ggml_tensor& node, int steps = kMostSteps) {
  if (is_our_product(node)) return true;
  if (steps == 0 || !(is_elementwise(node) || node.op == GGML_OP_VIEW)) return false;
  return std::any_of(node.src, node.src + 2, [&](const ggml_tensor* source) {
    return source != nullptr && source->ne[1] == node.ne[1] && source->ne[2] == node.ne[2] &&
           follows_product(*source, steps - 1);
  });
}

// Whether it is on the way from each slot's largest value to the factor by which down's input is rescaled.
bool makes_factors(const ggml_tensor& node) {
  if (node.ne[0] != 1) return false;
  if (node.op == GGML_OP_POOL_1D) return follows_product(*node.src[0]);
  return is_elementwise(node) && makes_factors(*node.src[0]);
}

bool is_slot(const ggml_tensor& node) { return node.op == GGML_OP_VIEW && follows_product(*node.src[0]); }

bool is_named(const ggml_tensor& tensor, std::string_view ending) {
  return std::string_view(owner_of(&tensor).name).ends_with(ending);
}

bool repeats_scales(const ggml_tensor& node) {
  return node.op == GGML_OP_REPEAT && is_named(*node.src[0], "exps.scale");
}

bool is_step(const ggml_tensor& node) {
  switch (node.op) {
    case GGML_OP_REPEAT: return repeats_scales(node);
    case GGML_OP_GET_ROWS: return repeats_scales(*node.src[0]);
    case GGML_OP_CONT: return is_slot(*node.src[0]);
    case GGML_OP_ADD: return is_slot(*node.src[1]) || follows_product(node);
    // The loader asks about a bias without its product.
    case GGML_OP_ADD_ID: return (is_ours(*node.src[1]) && is_named(*node.src[1], "exps.bias")) || follows_product(node);
    default: return follows_product(node) || makes_factors(node);
  }
}

}  // namespace

bool supports(const ggml_tensor& node) {
  // Tensors in ggml's own buffers are scheduled as if the plug-in were not there.
  if (ggml_op_is_empty(node.op)) return owner_of(&node).buffer == nullptr || is_ours(owner_of(&node));
  const auto is_offered = [](const ggml_tensor* source) { return source != nullptr && is_loaders_question(*source); };
  if (is_our_product(node)) return !is_offered(node.src[0]) || replaces_ggmls_copy();
  // Outside a whole layer, ggml's own code runs the steps, and it cannot read packed weights.
  const auto is_packed = [](const ggml_tensor* source) {
    return source != nullptr && packed_weights_of(owner_of(source)) != nullptr;
  };
  if (!is_step(node) || std::ranges::any_of(node.src, is_packed)) return false;
  if (std::ranges::any_of(node.src, is_offered)) return replaces_ggmls_copy();
  ggml_backend_dev_t cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
  return cpu != nullptr && ggml_backend_dev_supports_op(cpu, &node);
}

}  // namespace hostmoe::llama
