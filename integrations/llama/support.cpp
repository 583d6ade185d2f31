#include "integrations/llama/support.hpp"

#include <algorithm>
#include <string_view>

#include "integrations/llama/buffer.hpp"

namespace hostmoe::llama {
namespace {

// The longest activation that llama.cpp spells out has six steps, after a scale, a LoRA's sum and a bias.
constexpr int kMostSteps = 10;

bool is_our_product(const ggml_tensor& node) {
  return node.op == GGML_OP_MUL_MAT_ID && is_ours(*node.src[0]) && Weights::can_pack(*node.src[0]) &&
         node.src[1]->type == GGML_TYPE_F32 && node.src[1]->nb[0] == sizeof(float);
}

// Whether it has a row for each slot, made elementwise from one of our products.
bool follows_product(const ggml_tensor& node, int steps = kMostSteps) {
  constexpr ggml_op kSteps[] = {GGML_OP_ADD, GGML_OP_ADD_ID, GGML_OP_CLAMP, GGML_OP_DIV,   GGML_OP_GLU,
                                GGML_OP_MUL, GGML_OP_SCALE,  GGML_OP_SQR,   GGML_OP_UNARY, GGML_OP_VIEW};
  if (is_our_product(node)) return true;
  if (steps == 0 || std::ranges::count(kSteps, node.op) == 0) return false;
  return std::any_of(node.src, node.src + 2, [&](const ggml_tensor* source) {
    return source != nullptr && source->ne[1] == node.ne[1] && source->ne[2] == node.ne[2] &&
           follows_product(*source, steps - 1);
  });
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
    default: return follows_product(node);
  }
}

}  // namespace

bool supports(const ggml_tensor& node) {
  if (ggml_op_is_empty(node.op) || is_our_product(node)) return true;
  // Outside a whole chain, ggml's own code runs the steps, and it cannot read packed weights.
  const auto is_packed = [](const ggml_tensor* source) {
    return source != nullptr && weights_of(owner_of(source)) != nullptr;
  };
  if (!is_step(node) || std::ranges::any_of(node.src, is_packed)) return false;
  ggml_backend_dev_t cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
  return cpu != nullptr && ggml_backend_dev_supports_op(cpu, &node);
}

}  // namespace hostmoe::llama
