#include "integrations/llama/whole_layer.hpp"

#include <algorithm>
#include <cmath>
#include <string_view>
#include <utility>
#include <vector>

#include "integrations/llama/buffers.hpp"

namespace hostmoe::llama {
namespace {

using Node = const Tensor*;

bool has_shape(Node node, std::int64_t ne0, std::int64_t ne1, std::int64_t ne2) {
  return node->type == kFloatType && node->ne[0] == ne0 && node->ne[1] == ne1 && node->ne[2] == ne2 && node->ne[3] == 1;
}

// A whole layer's steps are never written out, so its views must stay within the step that they name.
bool is_plain_view(Node node, std::size_t offset) {
  Node whole = node->src[0];
  return node->op() == Op::view && ggml.is_contiguous(whole) && node->view_offs == whole->view_offs + offset;
}

// Walks back from the last node. Each function takes a node, and says whether it is the step that the function names.
class Matcher {
 public:
  bool summed_layer(Node last) {
    Node slots = sum(last);
    if (slots == nullptr) return false;
    whole.is_summed = true;
    if (slots->op() == Op::mul && !is_scale(slots->src[1]) && !is_factor(slots->src[1])) {
      whole.router_weights = take(slots)->src[1];
      slots = slots->src[0];
      if (!has_shape(whole.router_weights, 1, slots->ne[1], slots->ne[2])) return false;
    }
    return experts(slots);
  }

  bool unsummed_layer(Node last) {
    whole.slots = static_cast<int>(last->ne[1]);
    return ggml.is_contiguous(last) && experts(last);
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
    if (down == nullptr || recipe.down.held->sources.size() != 1) return false;
    // ggml would add that bias to the slots that have -1 too.
    if (recipe.down.bias != nullptr && slots->src[2] != whole.ids) return false;
    whole.down = down->src[0];
    recipe.intermediate_size = static_cast<int>(whole.down->ne[0]);
    recipe.hidden_size = static_cast<int>(whole.down->ne[1]);
    recipe.count = static_cast<int>(whole.down->ne[2]);
    Node activated = down->src[1];
    if (activated->op() != Op::div) return factors_ == nullptr && activation(activated);

    if (factors_ == nullptr) {
      if (whole.is_summed || recipe.down.bias != nullptr) return false;
      whole.pending_factors = activated->src[1];
    }
    return agrees(factors_, take(activated)->src[1]) && rescaling(activated->src[0]) && activation(activated->src[0]);
  }

  static bool is_factor(Node node) { return is_unary(node, "EXP"); }

  // The factors are powers of two, made from each row's largest magnitude.
  bool rescaling(Node activated) {
    Node node = factors_;
    if (!is_factor(node) || !has_shape(node, 1, activated->ne[1], activated->ne[2]) || !ggml.is_contiguous(node))
      return false;
    for (const Op op :
         {Op::unary, Op::scale, Op::clamp, Op::unary, Op::scale, Op::log, Op::scale, Op::pool_1d, Op::unary}) {
      if (node->op() != op) return false;
      node = take(node)->src[0];
    }
    return node == activated;
  }

  // Scales and biases may be picked by one other tensor than the products' ids.
  bool picks(Node ids) {
    return ids == nullptr || ids == whole.ids || (ggml.are_same_shape(ids, whole.ids) && agrees(whole.router_ids, ids));
  }

  // The first to be seen is the whole layer's.
  static bool agrees(Node& known, Node seen) {
    if (known == nullptr) known = seen;
    return known == seen;
  }

  // ((slot 0 + slot 1) + slot 2) ..., or a copy of slot 0. Returns the tensor that has the slots.
  Node sum(Node node) {
    if (!ggml.is_contiguous(node)) return nullptr;
    std::vector<Node> terms;
    if (node->op() == Op::cont && ggml.are_same_shape(node, node->src[0])) {
      node = take(node)->src[0];
    } else if (node->op() != Op::add) {
      return nullptr;
    }
    for (; node->op() == Op::add; node = node->src[0]) terms.push_back(take(node)->src[1]);
    terms.push_back(node);

    Node slots = nullptr;
    for (auto term = terms.rbegin(); term != terms.rend(); ++term, ++whole.slots) {
      if ((*term)->op() != Op::view || !agrees(slots, take(*term)->src[0])) return nullptr;
      if (!is_plain_view(*term, whole.slots * slots->nb[1]) || (*term)->nb[1] != slots->nb[2] ||
          !has_shape(*term, slots->ne[0], slots->ne[2], 1) || whole.slots >= slots->ne[1]) {
        return nullptr;
      }
    }
    return slots;
  }

  bool activation(Node node) {
    Recipe& recipe = whole.recipe;
    if (take(node)->op() == Op::glu && node->src[1] != nullptr) {
      return gated_unit(node) && first_product(node->src[0], recipe.gate) && first_product(node->src[1], recipe.up);
    }
    if (node->op() == Op::sqr && is_unary(node->src[0], "RELU")) {
      recipe.activation = ActivationKind::relu2;
      return first_product(take(node->src[0])->src[0], recipe.up);
    }
    for (const auto& [op, kind] : {std::pair{"SILU", ActivationKind::silu}, std::pair{"RELU", ActivationKind::relu},
                                   std::pair{"GELU", ActivationKind::gelu}}) {
      if (!is_unary(node, op)) continue;
      recipe.activation = kind;
      return first_product(node->src[0], recipe.up);
    }
    if (node->op() == Op::mul && node->src[0]->op() == Op::mul) return situ(take(node->src[0]), node->src[1]);
    if (node->op() != Op::mul || node->src[0]->op() != Op::clamp || node->src[1]->op() != Op::clamp) return false;
    Node gate = take(node->src[0]);
    Node up = take(node->src[1]);
    recipe.activation = ActivationKind::swiglu_capped;
    recipe.limit = up->parameters[1];
    return recipe.limit > 0 && up->parameters[0] == -recipe.limit && gate->parameters[0] == -INFINITY &&
           gate->parameters[1] == recipe.limit && is_unary(gate->src[0], "SILU") &&
           first_product(take(gate->src[0])->src[0], recipe.gate) && first_product(up->src[0], recipe.up);
  }

  bool situ(Node gated, Node up) {
    Recipe& recipe = whole.recipe;
    recipe.activation = ActivationKind::situ;
    Node gate = softly_capped(gated->src[0], recipe.alpha);
    if (up->op() == Op::scale) up = softly_capped(up, recipe.limit);
    return gate != nullptr && up != nullptr && is_unary(gated->src[1], "SIGMOID") &&
           take(gated->src[1])->src[0] == gate && first_product(gate, recipe.gate) && first_product(up, recipe.up);
  }

  // cap * tanh(x / cap). Returns x.
  Node softly_capped(Node node, float& cap) {
    const auto factor_of = [](Node scale) {
      return scale->op() == Op::scale && scale->parameters[1] == 0 ? scale->parameters[0] : 0;
    };
    cap = factor_of(node);
    if (!(cap > 0) || !is_unary(node->src[0], "TANH")) return nullptr;
    Node divided = take(take(take(node)->src[0])->src[0]);
    return factor_of(divided) == 1 / cap ? divided->src[0] : nullptr;
  }

  static bool is_unary(Node node, std::string_view name) {
    return node->op() == Op::unary && ggml.op_desc(node) == name;
  }

  bool gated_unit(Node node) {
    Recipe& recipe = whole.recipe;
    const std::string_view name = ggml.op_desc(node);
    if (name == "GEGLU") recipe.activation = ActivationKind::geglu;
    if (name == "GEGLU_ERF") recipe.activation = ActivationKind::geglu_erf;
    if (name == "REGLU") recipe.activation = ActivationKind::reglu;
    if (name == "SWIGLU" || recipe.activation != ActivationKind::swiglu) return true;
    if (name == "SWIGLU_OAI") recipe.activation = ActivationKind::swiglu_oai;
    recipe.alpha = node->parameters[2];
    recipe.limit = node->parameters[3];
    return (name == "SWIGLU_OAI" || name == "SWIGLU_CLAMP") && recipe.limit > 0;
  }

  // Gate or up, also as one half of a merged product.
  bool first_product(Node node, Recipe::Step& step) {
    const Recipe& recipe = whole.recipe;
    const int projections = node->op() == Op::view ? 2 : 1;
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
    return node != nullptr && std::ssize(step.held->sources) == projections && agrees(whole.input, node->src[1]) &&
           has_shape(whole.input, recipe.hidden_size, 1, node->ne[2]) &&
           node->ne[0] == std::int64_t{projections} * recipe.intermediate_size && node->src[0]->ne[2] == recipe.count;
  }

  // A value for each expert, repeated for each token and picked by the ids.
  static bool is_scale(Node node) { return node->op() == Op::get_rows && node->src[0]->op() == Op::repeat; }

  // Perhaps scaled, then perhaps multiplied by the factors if it is down, and then perhaps biased. Returns the product
  // itself.
  Node product(Node node, Recipe::Step& step) {
    Node bias = nullptr;
    Node bias_ids = nullptr;
    if (node->op() == Op::add_id) {
      bias = take(node)->src[1];
      bias_ids = node->src[2];
      node = node->src[0];
    }
    if (&step == &whole.recipe.down && node->op() == Op::mul && is_factor(node->src[1])) {
      factors_ = take(node)->src[1];
      node = node->src[0];
    }
    Node scales = nullptr;
    Node scale_ids = nullptr;
    if (node->op() == Op::mul && is_scale(node->src[1])) {
      Node picked = take(take(node)->src[1]);
      scales = take(picked->src[0])->src[0];
      scale_ids = picked->src[1];
      node = node->src[0];
      if (!has_shape(picked, 1, node->ne[1], node->ne[2])) return nullptr;
    }
    if (node->op() != Op::mul_mat_id || !agrees(whole.ids, take(node)->src[2])) return nullptr;
    step.held = held_for(*node);
    if (!step.held || !picks(bias_ids) || !picks(scale_ids)) return nullptr;
    // A layer has one layout, and the memory for copies may have run out in the middle of this one.
    if (step.held->is_in_place != whole.recipe.down.held->is_in_place) return nullptr;

    const std::int64_t count = node->src[0]->ne[2];
    if (bias != nullptr) {
      if (!watch_biases(*bias) || !has_shape(bias, node->ne[0], count, 1) || !ggml.is_contiguous(bias)) return nullptr;
      step.bias = static_cast<const float*>(bias->data);
    }
    if (scales != nullptr) {
      // They are read now, before any node of the graph has run.
      if (owner_of(scales).op() != Op::none || !has_shape(scales, 1, count, 1)) return nullptr;
      for (int expert = 0; expert < count; ++expert) step.scales.push_back(*element<float>(*scales, 0, expert));
    }
    return node;
  }

  Node factors_ = nullptr;
};

bool is_read_only_within(const Matcher& matcher, const Graph& graph, int index) {
  Node node = graph.nodes[index];
  std::ptrdiff_t reads = node == matcher.whole.pending_factors ? 1 : 0;
  for (Node member : matcher.members) reads += std::ranges::count(member->src, node);
  return (node->flags & kOutputFlag) == 0 && reads == graph.readers_of(node);
}

// Finds the whole layer's first node. It fails if anything else reads a step, or lies between them.
bool stands_alone(Matcher& matcher, const Graph& graph, int last) {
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

std::shared_ptr<const Held> held_for(const Tensor& product) {
  Weights* weights =
      has_known_sources(product) && has_float_rows(*product.src[1]) ? weights_of(*product.src[0]) : nullptr;
  return weights != nullptr ? weights->hold(rows_in(product)) : nullptr;
}

std::optional<WholeLayer> whole_layer_ending_at(const Graph& graph, int node) {
  for (const auto kind : {&Matcher::summed_layer, &Matcher::unsummed_layer}) {
    Matcher matcher;
    if (!(matcher.*kind)(graph.nodes[node]) || !stands_alone(matcher, graph, node)) continue;
    if (!std::ranges::all_of(matcher.members, [](Node member) { return has_known_sources(*member); })) continue;
    matcher.whole.recipe.biases_version = biases_version();
    return std::move(matcher.whole);
  }
  return std::nullopt;
}

}  // namespace hostmoe::llama
