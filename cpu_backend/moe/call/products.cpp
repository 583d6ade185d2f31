// The step that every phase of products shares: it finds a piece's activations, and has a method multiply them.
#include <array>

#include "cpu_backend/moe/call/phases.hpp"

namespace hostmoe::moe {
namespace {

bool is_down_of(const Call& call, const Operator& matrix) {
  return call.computation.down && &matrix == &*call.computation.down;
}

// Points `inputs` at the group's activations, and returns the first method that accepts them. The intermediates
// exist in only one encoding, so the first choice for down must never refuse.
const Method& offer_inputs(const Call& call, const Operator& matrix, const RouteGroup& group, int thread,
                           std::span<const void*> inputs) {
  const bool is_down = is_down_of(call, matrix);
  for (const KernelChoice* choice = matrix.first_choice(group.expert_routes);; ++choice) {
    const ActivationRows from = is_down ? call.workspace.intermediates(call.computation, group.expert_routes)
                                        : call.workspace.inputs(call.computation, *choice->input);
    for (int i = 0, route = group.first; i < group.count; ++i, ++route) {
      inputs[i] = from.row(is_down ? route : input_row(call, call.workspace.routing().route(route).token, thread));
    }
    if (choice->method->take_inputs(inputs, thread)) return *choice->method;
  }
}

// A router weight on the input passes through the product, so it is applied here, and a token needs no copy of its
// input for each expert.
void scale_and_add_bias(const Call& call, const Operator& matrix, const RouteGroup& group, topology::RowRange rows,
                        float* sums) {
  const HeldProjection& weights = *matrix.weights;
  const bool weighted = call.computation.router_weight_on_input && !call.writes_slots() && !is_down_of(call, matrix);
  const float* row_scales = weights.at(weights.row_scales, group.expert, rows.first);
  const float* bias = weights.at(weights.bias, group.expert, rows.first);
  if (!weighted && weights.expert_scales.empty() && row_scales == nullptr && bias == nullptr) return;
  const float scale = weights.expert_scales.empty() ? 1.0F : weights.expert_scales[group.expert];
  for (int i = 0; i < group.count; ++i) {
    const float weight = weighted ? call.workspace.routing().route(group.first + i).weight : 1.0F;
    call.kernels.scale_and_shift(sums + i * kernels::kSumsStride, scale * weight, row_scales, bias, rows.count);
  }
}

}  // namespace

void multiply_piece(const Call& call, const Operator& matrix, const Piece& piece, int thread, float* sums,
                    const std::byte* upcoming) {
  // Another call may overtake here and no later, because it would use the same multiplier's buffers.
  call.job.between_steps(thread);
  const RouteGroup& group = piece.group;
  const topology::RowRange rows = piece.rows;
  std::array<const void*, kernels::kMaxTileTokens> inputs;
  const Method& method = offer_inputs(call, matrix, group, thread, std::span(inputs).first(group.count));

  const PanelId first{piece.partition, group.expert, rows.first};
  kernels::Product product{.weights = nullptr,
                           .panel_bytes = matrix.panel_bytes,
                           .panels = rows.count / kernels::kPanelRows,
                           .columns = matrix.columns,
                           .inputs = inputs.data(),
                           .tokens = group.count,
                           .sums = sums,
                           .upcoming = upcoming != nullptr ? upcoming : matrix.weights->address(first),
                           .expand = matrix.expand,
                           .prefetch = call.computation.prefetch};
  method.multiply(product, first, call.workspace.panel_scratch(thread), thread);
  scale_and_add_bias(call, matrix, group, rows, sums);
}

}  // namespace hostmoe::moe
