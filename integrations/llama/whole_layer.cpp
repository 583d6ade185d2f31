#include "integrations/llama/whole_layer.hpp"

#include <algorithm>
#include <cmath>
#include <string_view>
#include <utility>
#include <vector>

#include "integrations/llama/buffer.hpp"
#include "integrations/llama/buffer_state.hpp"

namespace hostmoe::llama {
namespace {

using Node = const ggml_tensor*;

bool has_shape(Node node, std::int64_t ne0, std::int64_t ne1, std::int64_t ne2) {
  return node->type == GGML_TYPE_F32 && node->ne[0] == ne0 && node->ne[1] == ne1 && node->ne[2] == ne2 &&
         node->ne[3] == 1;
}

// A whole layer's steps are never written out, so its views must stay within the step that they name.
bool is_plain_view(Node node, std::size_t offset) {
  Node whole = node->src[0];
  return node->op == GGML_OP_VIEW && ggml_is_contiguous(whole) && node->view_offs == whole->view_offs + offset;
}

// Walks back from the last node. Each function takes a node, and says whether it is the step that the function names.
class Matcher {
 public:
  bool summed_layer(Node last) {
    Node slots = sum(last);
    if (slots == nullptr) return false;
    whole.is_summed = true;
    if (slots->op == GGML_OP_MUL && !is_scale(slots->src[1]) && !is_factor(slots->src[1])) {
      whole.router_weights = take(slots)->src[1];
      slots = slots->src[0];
      if (!has_shape(whole.router_weights, 1, slots->ne[1], slots->ne[2])) return false;
    }
    return experts(slots);
  }

  bool unsummed_layer(Node last) {
    whole.slots = static_cast<int>(last->ne[1]);
    return ggml_is_contiguous(last) && experts(last);
  }

  WholeLayer whole;
  std::vector<Node> members;

 private:
  Node take(Node node) {
    if (std::ranges::count(members, node) == 0) members.push_back(node);
    return node;
  }

  bool experts(Node slots) {
    Recipe& recipe = whole.recipe;
    Node down = product(slots, recipe.down);
    if (down == nullptr || recipe.down.weights->projection_count() != 1) return false;
    // ggml would add that bias to the slots that have -1 too.
    if (recipe.down.bias != nullptr && slots->src[2] != whole.ids) return false;
    whole.down = down->src[0];
    recipe.intermediate_size = static_cast<int>(whole.down->ne[0]);
    recipe.hidden_size = static_cast<int>(whole.down->ne[1]);
    recipe.count = static_cast<int>(whole.down->ne[2]);
    Node activated = down->src[1];
    if (activated->op != GGML_OP_DIV) return factors_ == nullptr && activation(activated);

    if (factors_ == nullptr) {
      if (whole.is_summed || recipe.down.bias != nullptr) return false;
      whole.pending_factors = activated->src[1];
    }
    return agrees(factors_, take(activated)->src[1]) && rescaling(activated->src[0]) && activation(activated->src[0]);
  }

  static bool is_factor(Node node) { return is_unary(node, GGML_UNARY_OP_EXP); }

  // The factors are powers of two, made from each row's largest magnitude.
  bool rescaling(Node activated) {
    Node node = factors_;
    if (!is_factor(node) || !has_shape(node, 1, activated->ne[1], activated->ne[2]) || !ggml_is_contiguous(node))
      return false;
    for (const ggml_op op : {GGML_OP_UNARY, GGML_OP_SCALE, GGML_OP_CLAMP, GGML_OP_UNARY, GGML_OP_SCALE, GGML_OP_LOG,
                             GGML_OP_SCALE, GGML_OP_POOL_1D, GGML_OP_UNARY}) {
      if (node->op != op) return false;
      node = take(node)->src[0];
    }
    return node == activated;
  }

  // Scales and biases may be picked by one other tensor than the products' ids.
  bool picks(Node ids) {
    return ids == nullptr || ids == whole.ids || (ggml_are_same_shape(ids, whole.ids) && agrees(whole.router_ids, ids));
  }

  // The first to be seen is the whole layer's.
  static bool agrees(Node& known, Node seen) {
    if (known == nullptr) known = seen;
    return known == seen;
  }

  // ((slot 0 + slot 1) + slot 2) ..., or a copy of slot 0. Returns the tensor that has the slots.
  Node sum(Node node) {
    if (!ggml_is_contiguous(node)) return nullptr;
    std::vector<Node> terms;
    if (node->op == GGML_OP_CONT && ggml_are_same_shape(node, node->src[0])) {
      node = take(node)->src[0];
    } else if (node->op != GGML_OP_ADD) {
      return nullptr;
    }
    for (; node->op == GGML_OP_ADD; node = node->src[0]) terms.push_back(take(node)->src[1]);
    terms.push_back(node);

    Node slots = nullptr;
    for (auto term = terms.rbegin(); term != terms.rend(); ++term, ++whole.slots) {
      if ((*term)->op != GGML_OP_VIEW || !agrees(slots, take(*term)->src[0])) return nullptr;
      if (!is_plain_view(*term, whole.slots * slots->nb[1]) || (*term)->nb[1] != slots->nb[2] ||
          !has_shape(*term, slots->ne[0], slots->ne[2], 1) || whole.slots >= slots->ne[1]) {
        return nullptr;
      }
    }
    return slots;
  }

  bool activation(Node node) {
    Recipe& recipe = whole.recipe;
    if (take(node)->op == GGML_OP_GLU && node->src[1] != nullptr) {
      return gated_unit(node) && first_product(node->src[0], recipe.gate) && first_product(node->src[1], recipe.up);
    }
    if (node->op == GGML_OP_SQR && is_unary(node->src[0], GGML_UNARY_OP_RELU)) {
      recipe.activation = ActivationKind::relu2;
      return first_product(take(node->src[0])->src[0], recipe.up);
    }
    for (const auto& [op, kind] :
         {std::pair{GGML_UNARY_OP_SILU, ActivationKind::silu}, std::pair{GGML_UNARY_OP_RELU, ActivationKind::relu},
          std::pair{GGML_UNARY_OP_GELU, ActivationKind::gelu}}) {
      if (!is_unary(node, op)) continue;
      recipe.activation = kind;
      return first_product(node->src[0], recipe.up);
    }
    if (node->op == GGML_OP_MUL && node->src[0]->op == GGML_OP_MUL) return situ(take(node->src[0]), node->src[1]);
    if (node->op != GGML_OP_MUL || node->src[0]->op != GGML_OP_CLAMP || node->src[1]->op != GGML_OP_CLAMP) return false;
    Node gate = take(node->src[0]);
    Node up = take(node->src[1]);
    recipe.activation = ActivationKind::swiglu_capped;
    recipe.limit = ggml_get_op_params_f32(up, 1);
    return recipe.limit > 0 && ggml_get_op_params_f32(up, 0) == -recipe.limit &&
           ggml_get_op_params_f32(gate, 0) == -INFINITY && ggml_get_op_params_f32(gate, 1) == recipe.limit &&
           is_unary(gate->src[0], GGML_UNARY_OP_SILU) && first_product(take(gate->src[0])->src[0], recipe.gate) &&
           first_product(up->src[0], recipe.up);
  }

  bool situ(Node gated, Node up) {
    Recipe& recipe = whole.recipe;
    recipe.activation = ActivationKind::situ;
    Node gate = softly_capped(gated->src[0], recipe.alpha);
    if (up->op == GGML_OP_SCALE) up = softly_capped(up, recipe.limit);
    return gate != nullptr && up != nullptr && is_unary(gated->src[1], GGML_UNARY_OP_SIGMOID) &&
           take(gated->src[1])->src[0] == gate && first_product(gate, recipe.gate) && first_product(up, recipe.up);
  }

  // cap * tanh(x / cap). Returns x.
  Node softly_capped(Node node, float& cap) {
    const auto factor_of = [](Node scale) {
      return scale->op == GGML_OP_SCALE && ggml_get_op_params_f32(scale, 1) == 0 ? ggml_get_op_params_f32(scale, 0) : 0;
    };
    cap = factor_of(node);
    if (!(cap > 0) || !is_unary(node->src[0], GGML_UNARY_OP_TANH)) return nullptr;
    Node divided = take(take(take(node)->src[0])->src[0]);
    return factor_of(divided) == 1 / cap ? divided->src[0] : nullptr;
  }

  static bool is_unary(Node node, ggml_unary_op op) {
    return node->op == GGML_OP_UNARY && ggml_get_unary_op(node) == op;
  }

  // By name, since not every ggml has them all.
  bool gated_unit(Node node) {
    Recipe& recipe = whole.recipe;
    const std::string_view name = ggml_glu_op_name(ggml_get_glu_op(node));
    if (name == "GEGLU") recipe.activation = ActivationKind::geglu;
    if (name == "GEGLU_ERF") recipe.activation = ActivationKind::geglu_erf;
    if (name == "REGLU") recipe.activation = ActivationKind::reglu;
    if (name == "SWIGLU" || recipe.activation != ActivationKind::swiglu) return true;
    if (name == "SWIGLU_OAI") recipe.activation = ActivationKind::swiglu_oai;
    recipe.alpha = ggml_get_op_params_f32(node, 2);
    recipe.limit = ggml_get_op_params_f32(node, 3);
    return (name == "SWIGLU_OAI" || name == "SWIGLU_CLAMP") && recipe.limit > 0;
  }

  // Gate or up, also as one half of a merged product.
  bool first_product(Node node, Recipe::Step& step) {
    const Recipe& recipe = whole.recipe;
    const int projections = node->op == GGML_OP_VIEW ? 2 : 1;
    if (projections == 2) {
      Node merged_product = take(node)->src[0];
      step.index = is_plain_view(node, 0) ? 0 : 1;
      if (!is_plain_view(node, step.index * merged_product->nb[1] / 2) || node->nb[1] != merged_product->nb[1] ||
          node->nb[2] != merged_product->nb[2] ||
          !has_shape(node, recipe.intermediate_size, merged_product->ne[1], merged_product->ne[2])) {
        return false;
      }
      node = merged_product;
    }
    node = product(node, step);
    return node != nullptr && step.weights->projection_count() == projections && agrees(whole.input, node->src[1]) &&
           has_shape(whole.input, recipe.hidden_size, 1, node->ne[2]) &&
           node->ne[0] == std::int64_t{projections} * recipe.intermediate_size && node->src[0]->ne[2] == recipe.count;
  }

  // A value for each expert, repeated for each token and picked by the ids.
  static bool is_scale(Node node) { return node->op == GGML_OP_GET_ROWS && node->src[0]->op == GGML_OP_REPEAT; }

  // Perhaps scaled, then perhaps multiplied by the factors if it is down, and then perhaps biased. Returns the product
  // itself.
  Node product(Node node, Recipe::Step& step) {
    Node bias = nullptr;
    Node bias_ids = nullptr;
    if (node->op == GGML_OP_ADD_ID) {
      bias = take(node)->src[1];
      bias_ids = node->src[2];
      node = node->src[0];
    }
    if (&step == &whole.recipe.down && node->op == GGML_OP_MUL && is_factor(node->src[1])) {
      factors_ = take(node)->src[1];
      node = node->src[0];
    }
    Node scales = nullptr;
    Node scale_ids = nullptr;
    if (node->op == GGML_OP_MUL && is_scale(node->src[1])) {
      Node picked = take(take(node)->src[1]);
      scales = take(picked->src[0])->src[0];
      scale_ids = picked->src[1];
      node = node->src[0];
      if (!has_shape(picked, 1, node->ne[1], node->ne[2])) return nullptr;
    }
    if (node->op != GGML_OP_MUL_MAT_ID || !agrees(whole.ids, take(node)->src[2])) return nullptr;
    step.weights = weights_of(*node->src[0]);
    if (step.weights == nullptr || !has_float_rows(*node->src[1]) || !picks(bias_ids) || !picks(scale_ids))
      return nullptr;

    const std::int64_t count = node->src[0]->ne[2];
    if (bias != nullptr) {
      if (!is_constant(*bias) || !has_shape(bias, node->ne[0], count, 1) || !ggml_is_contiguous(bias)) return nullptr;
      step.bias = static_cast<const float*>(bias->data);
    }
    if (scales != nullptr) {
      // They are read now, before any node of the graph has run.
      if (owner_of(scales).op != GGML_OP_NONE || !has_shape(scales, 1, count, 1)) return nullptr;
      for (int expert = 0; expert < count; ++expert) step.scales.push_back(*element<float>(*scales, 0, expert));
    }
    return node;
  }

  Node factors_ = nullptr;
};

bool is_read_only_within(const Matcher& matcher, const ggml_cgraph& graph, int index) {
  Node node = graph.nodes[index];
  std::ptrdiff_t reads = node == matcher.whole.pending_factors ? 1 : 0;
  for (Node member : matcher.members) reads += std::ranges::count(member->src, node);
  return (node->flags & GGML_TENSOR_FLAG_OUTPUT) == 0 && reads == ggml_node_get_use_count(&graph, index);
}

// Finds the whole layer's first node. It fails if anything else reads a step, or lies between them.
bool stands_alone(Matcher& matcher, const ggml_cgraph& graph, int last) {
  int first = last;
  for (std::size_t missing = matcher.members.size() - 1; missing > 0;) {
    if (--first < 0) return false;  // the rest ran earlier, or elsewhere
    if (std::ranges::count(matcher.members, graph.nodes[first]) > 0) {
      if (!is_read_only_within(matcher, graph, first)) return false;
      --missing;
    } else if (!computes_nothing(*graph.nodes[first])) {
      return false;  // it may reuse the memory of the whole layer's input
    }
  }
  matcher.whole.first_node = first;
  matcher.whole.last_node = last;
  return true;
}

}  // namespace

std::optional<WholeLayer> whole_layer_ending_at(const ggml_cgraph& graph, int node) {
  for (const auto kind : {&Matcher::summed_layer, &Matcher::unsummed_layer}) {
    Matcher matcher;
    if (!(matcher.*kind)(graph.nodes[node]) || !stands_alone(matcher, graph, node)) continue;
    matcher.whole.recipe.constants_version = constants_version();
    return std::move(matcher.whole);
  }
  return std::nullopt;
}

}  // namespace hostmoe::llama
