#include "cpu_backend/moe/call/products.hpp"

#include <array>

namespace hostmoe::moe {
namespace {

bool is_down_of(const Call& call, const Operator& matrix) {
  return call.computation.down && &matrix == &*call.computation.down;
}

// Points `inputs` at the group's activations, and returns the first multiplier that accepts them. The intermediates
// exist in only one encoding, so the first choice for down must never refuse.
kernels::Multiplier& offer_inputs(const Call& call, const Operator& matrix, const RouteGroup& group, int thread,
                                  std::span<const void*> inputs) {
  const bool is_down = is_down_of(call, matrix);
  for (const KernelChoice* choice = matrix.first_choice(group.expert_routes);; ++choice) {
    const ActivationRows from = is_down ? call.workspace.intermediates(call.computation, group.expert_routes)
                                        : call.workspace.inputs(call.computation, *choice->input);
    for (int i = 0, route = group.first; i < group.count; ++i, ++route) {
      inputs[i] = from.row(is_down ? route : input_row(call, call.workspace.routing().route(route).token, thread));
    }
    if (choice->multiplier->take_inputs(inputs, thread)) return *choice->multiplier;
  }
}

// A router weight on the input passes through the product, so it is applied here, and a token needs no copy of its
// input for each expert.
void scale_and_add_bias(const Call& call, const Operator& matrix, const RouteGroup& group, topology::RowRange rows,
                        float* sums) {
  const HeldProjection& weights = *matrix.weights;
  const bool weighted = call.computation.router_weight_on_input && !is_down_of(call, matrix);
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
  const RouteGroup& group = piece.group;
  const topology::RowRange rows = piece.rows;
  std::array<const void*, kernels::kMaxTileTokens> inputs;
  kernels::Multiplier& multiplier = offer_inputs(call, matrix, group, thread, std::span(inputs).first(group.count));

  // Panels that must first be readied in scratch memory go one at a time, and others all at once.
  const int height = matrix.scratch_bytes == 0 ? rows.count : kernels::kPanelRows;
  std::byte* scratch = call.workspace.panel_scratch(call.computation, thread);
  const Store& store = matrix.store();
  for (int done = 0; done < rows.count; done += height) {
    const PanelId panel{piece.partition, group.expert, rows.first + done};
    const std::byte* next = done + height < rows.count
                                ? store.address({piece.partition, group.expert, panel.row + height})
                            : upcoming != nullptr ? upcoming
                                                  : store.address(panel);
    kernels::Product product{.weights = store.read(panel, scratch + matrix.wide_scratch_bytes, next),
                             .panel_bytes = matrix.panel_bytes,
                             .panels = height / kernels::kPanelRows,
                             .columns = matrix.columns,
                             .inputs = inputs.data(),
                             .tokens = group.count,
                             .sums = sums + done,
                             .upcoming = next,
                             .expand = matrix.expand,
                             .prefetch = call.computation.prefetch};
    if (matrix.widen != nullptr) {
      matrix.widen(product.weights, matrix.columns, scratch, next);
      product.weights = scratch;
      product.upcoming = scratch;  // Widening has prefetched the next panel already.
    }
    multiplier.multiply(product, thread);
  }
  scale_and_add_bias(call, matrix, group, rows, sums);
}

}  // namespace hostmoe::moe
