#include "cpu_backend/moe/validate.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <string_view>

#include "base/errors.hpp"
#include "base/limits.hpp"
#include "cpu_backend/moe/call/elements.hpp"
#include "cpu_backend/moe/layout/decision.hpp"
#include "settings/table.hpp"
#include "sources/source.hpp"

namespace hostmoe::moe {
namespace {

void check_data(const Projection& projection, int experts, int rows, int columns) {
  const std::size_t row = row_bytes(projection.format, columns);
  const std::size_t row_stride = projection.row_stride != 0 ? projection.row_stride : row;
  std::size_t all_rows = 0;
  if (row_stride < row || __builtin_mul_overflow(row_stride, rows, &all_rows))
    throw invalid_argument("a row stride of {} bytes does not suit rows of {}", row_stride, row);
  const std::size_t matrix = all_rows - (row_stride - row);
  const std::size_t stride = projection.expert_stride != 0 ? projection.expert_stride : all_rows;
  if (stride < matrix) {
    throw invalid_argument("the expert stride of {} bytes is less than one matrix of {}", stride, matrix);
  }
  const std::size_t size = projection.data.data() != nullptr ? projection.data.size() : 0;
  std::size_t last_matrix = 0;
  if (__builtin_mul_overflow(stride, experts - 1, &last_matrix) || size < matrix || size - matrix < last_matrix) {
    throw invalid_argument("{} bytes are too few for {} {} matrices of {} x {}, {} bytes apart", size, experts,
                           format_name(projection.format), rows, columns, stride);
  }
}

// `has` gives the experts, rows and columns of a source or a store, and `wanted` those of the description.
void check_origin(const Projection& projection, Format format, std::array<int, 3> has, std::array<int, 3> wanted) {
  if (!projection.data.empty() || projection.expert_stride != 0 || projection.row_stride != 0 ||
      projection.format != format) {
    throw invalid_argument("with a source, its format, data and strides cannot be changed");
  }
  if (has[0] < wanted[0] || has[1] != wanted[1] || has[2] != wanted[2]) {
    throw invalid_argument("its source has {} matrices of {} x {}, not {} of {} x {}", has[0], has[1], has[2],
                           wanted[0], wanted[1], wanted[2]);
  }
}

void check_weights(const Projection& projection, int experts, int rows, int columns) {
  if (const auto& store = projection.source.store) {
    check_origin(projection, store->nominal_format,
                 {store->residency.experts(), store->shape.rows, store->shape.columns}, {experts, rows, columns});
  } else if (const auto& source = projection.source.rows) {
    check_origin(projection, source->nominal_format, {source->experts, source->rows, source->columns},
                 {experts, rows, columns});
  } else {
    check_data(projection, experts, rows, columns);
  }
  const auto check_size = [&](std::string_view what, std::span<const float> values, std::size_t wanted) {
    if (values.empty() || values.size() == wanted) return;
    throw invalid_argument("{} has {} values, not {}", what, values.size(), wanted);
  };
  if (projection.scales.size() != static_cast<std::size_t>(experts) * rows)
    check_size("scales", projection.scales, experts);
  check_size("bias", projection.bias, static_cast<std::size_t>(experts) * rows);
}

void check_projection(const std::string& name, const Projection& projection, int experts, int rows, int columns) {
  naming_errors(name + " projection", [&] { check_weights(projection, experts, rows, columns); });
}

void check_router(const Router& router, int experts, int hidden_size) {
  if (router.count == 0 && router.weights.data.empty() && !router.weights.source) return;
  check_range("the router's count", router.count, experts, kMaxExperts);
  check_projection("router", router.weights, 1, router.count, hidden_size);
  if (const kernels::FormatInfo& format = kernels::format_info(router.weights.format); &format.wide() != &format)
    throw invalid_argument("a router cannot be in {}", format.name);
  if (router.weights.source.store) throw invalid_argument("a router cannot come from Matrices");
  if (!router.score_bias.empty() && std::ssize(router.score_bias) != router.count)
    throw invalid_argument("the router's score_bias has {} values, not {}", router.score_bias.size(), router.count);
}

void check_activation(const Activation& activation) {
  check_range("the activation's kind", static_cast<int>(activation.kind), 0, std::ssize(detail::kActivations) - 1);
  if (!(activation.limit >= 0))
    throw invalid_argument("the activation's limit must be 0 or more, not {}", activation.limit);
  if (!std::isfinite(activation.alpha)) throw invalid_argument("the activation's alpha must be finite");
  if (activation.kind == ActivationKind::situ && activation.alpha <= 0)
    throw invalid_argument("situ's alpha must be above 0");
  if (const auto traits = detail::traits_of(activation.kind); activation.limit != 0 && !traits.takes_limit)
    throw invalid_argument("the activation {} takes no limit", traits.name);
}

void check_options(const LayerOptions& options, int experts) {
  check_range("the layout", static_cast<int>(options.layout), 0, std::ssize(settings::kLayouts) - 1);
  check_range("LayerOptions::kernels", static_cast<int>(options.kernels), 0, std::ssize(settings::kKernels) - 1);
  if (options.quantize_bits != 0 && options.quantize_bits != 4 && options.quantize_bits != 8)
    throw invalid_argument("weights can be quantized to 8 or 4 bits, not {}", options.quantize_bits);
  if (options.quantize_bits != 0 && options.layout == Layout::in_place)
    throw invalid_argument("weights that stay in place cannot be quantized");
  if (options.model_layers < 0) throw invalid_argument("model_layers must be 0 or more, not {}", options.model_layers);
  for (const int expert : options.expert_map) check_range("an entry of expert_map", expert, 0, experts - 1);
  check_range("the length of expert_map", std::ssize(options.expert_map), 0, kMaxExperts);
  const std::int64_t in_layer = options.expert_map.empty() ? experts : std::ssize(options.expert_map);
  for (const int expert : options.left_out) check_range("an expert to leave out", expert, 0, in_layer - 1);
}

bool shares_matrices(const Experts& experts) {
  return experts.gate.source.store || experts.up.source.store || experts.down.source.store;
}

void check_shareable(const LayerOptions& options, bool shares) {
  if (!options.expert_map.empty() || !options.left_out.empty())
    throw invalid_argument("Matrices, and layers that share them, cannot map experts or leave any out");
  if (shares && options.layout == Layout::in_place)
    throw invalid_argument("weights that Matrices have packed cannot stay in place");
}

void check_array(std::string_view name, const void* data, DType type, bool wants_float) {
  if (wants_float ? !is_float(type) : !is_integer(type))
    throw invalid_argument("{} must be {}", name, wants_float ? "f32, bf16 or f16" : "i32 or i64");
  if (data == nullptr) throw invalid_argument("{} is null", name);
  if (reinterpret_cast<std::uintptr_t>(data) % element_bytes(type) != 0)
    throw invalid_argument("{} is not aligned to its {}-byte elements", name, element_bytes(type));
}

}  // namespace

void validate(const Experts& experts, const LayerOptions& options) {
  check_range("the expert count", experts.count, 1, kMaxExperts);
  check_range("hidden_size", experts.hidden_size, 1, kMaxLayerWidth);
  check_range("intermediate_size", experts.intermediate_size, 1, kMaxLayerWidth);
  check_activation(experts.activation);
  check_options(options, experts.count);
  if (experts.activation.gated()) {
    check_projection("gate", experts.gate, experts.count, experts.intermediate_size, experts.hidden_size);
  } else if (!experts.gate.data.empty() || experts.gate.source || !experts.gate.scales.empty() ||
             !experts.gate.bias.empty()) {
    throw invalid_argument("gate projection: the activation has no gate, so it must be empty");
  }
  check_projection("up", experts.up, experts.count, experts.intermediate_size, experts.hidden_size);
  check_projection("down", experts.down, experts.count, experts.hidden_size, experts.intermediate_size);
  check_router(experts.router, experts.count, experts.hidden_size);
  if (shares_matrices(experts)) check_shareable(options, true);
}

void validate(const Projection& projection, int count, int outputs, int inputs, const LayerOptions& options) {
  check_range("the expert count", count, 1, kMaxExperts);
  check_range("outputs", outputs, 1, kMaxLayerWidth);
  check_range("inputs", inputs, 1, kMaxLayerWidth);
  check_options(options, count);
  check_shareable(options, projection.source.store != nullptr);
  if (!projection.scales.empty() || !projection.bias.empty())
    throw invalid_argument("Matrices have no scales and no bias: give those to the layers that share them");
  check_projection("the", projection, count, outputs, inputs);
  // This throws if quantized rows would end within a block.
  (void)held_format(lone_projection(projection, count, outputs, inputs), options).row_bytes(inputs);
}

settings::Obstacles obstacles_of(const Experts& experts) {
  if (shares_matrices(experts)) return {.to_in_place = "it shares Matrices", .to_quantizing = "it shares Matrices"};
  if (is_from_checkpoint(projections_of(experts))) return {};
  return {.to_in_place = "the program may free or change the arrays that it has loaded from"};
}

void validate(const Batch& batch, bool has_router_weights) {
  check_range("tokens", batch.tokens, 0, kMaxTokens);
  if (batch.adds_to_output && !has_router_weights)
    throw invalid_argument("a call with a row for each slot cannot add to its output");
  if (batch.tokens == 0) return;
  check_range("top_k", batch.top_k, 1, kMaxTopK);
  check_array("hidden_states", batch.hidden_states.data, batch.hidden_states.type, true);
  check_array("expert_ids", batch.expert_ids.data, batch.expert_ids.type, false);
  if (has_router_weights) check_array("router_weights", batch.router_weights.data, batch.router_weights.type, true);
  check_array("output", batch.output.data, batch.output.type, true);
}

void check_overlaps(const Batch& batch, bool has_router_weights, int experts, int inputs, int outputs) {
  if (batch.tokens == 0) return;
  const std::int64_t slots = batch.tokens * batch.top_k;
  const auto start = reinterpret_cast<std::uintptr_t>(batch.output.data);
  const auto end = start + (has_router_weights ? batch.tokens : slots) * outputs * element_bytes(batch.output.type);
  const auto check = [&](std::string_view name, const void* data, std::size_t bytes) {
    if (const auto other = reinterpret_cast<std::uintptr_t>(data);
        data != nullptr && other < end && start < other + bytes)
      throw invalid_argument("output overlaps {}", name);
  };
  const Input& hidden = batch.hidden_states;
  if (!has_router_weights || hidden.data != batch.output.data || hidden.type != batch.output.type) {
    check(has_router_weights ? "hidden_states without being the same array, of the same type" : "hidden_states",
          hidden.data, batch.tokens * inputs * element_bytes(hidden.type));
  }
  check("expert_ids", batch.expert_ids.data, slots * element_bytes(batch.expert_ids.type));
  if (has_router_weights)
    check("router_weights", batch.router_weights.data, slots * element_bytes(batch.router_weights.type));
  check("skipped_experts", batch.skipped_experts, experts);
}

}  // namespace hostmoe::moe
