#include "cpu_backend/moe/call/products.hpp"

#include <algorithm>
#include <array>
#include <utility>

namespace hostmoe::moe {
namespace {

bool is_down_of(const Call& call, const Operator& matrix) {
  return call.computation.down && &matrix == &*call.computation.down;
}

// Points `inputs` at the group's activations, and returns the first choice that accepts them. The intermediates
// exist in only one encoding, so the first choice for down must never refuse.
const KernelChoice& offer_inputs(const Call& call, const Operator& matrix, const RouteGroup& group, int thread,
                                 std::span<const void*> inputs) {
  const bool is_down = is_down_of(call, matrix);
  for (const KernelChoice* choice = matrix.first_choice(group.expert_routes);; ++choice) {
    const ActivationRows from = is_down ? call.workspace.intermediates(call.computation, group.expert_routes)
                                        : call.workspace.inputs(call.computation, *choice->input);
    for (int i = 0, route = group.first; i < group.count; ++i, ++route) {
      inputs[i] = from.row(is_down ? route : input_row(call, call.workspace.routing().route(route).token, thread));
    }
    if (choice->multiplier->take_inputs(inputs, thread)) return *choice;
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

PanelId panel_after(PanelId first, int panels) {
  return {first.partition, first.expert, first.row + panels * kernels::kPanelRows};
}

// Packs or widens the product's panels in scratch memory, and multiplies them there. With few tokens each goes alone
// and stays in L1. With more, several go together, so that the activations are read once for all of them.
void ready_and_multiply(const Operator& matrix, kernels::Multiplier& multiplier, const kernels::Product& whole,
                        PanelId first, std::byte* scratch, int thread) {
  constexpr int kFewTokens = 8;  // Up to so many, the kernels decode in registers and are bound by memory.
  const int at_once = whole.tokens <= kFewTokens ? matrix.least_readied_panels : matrix.most_readied_panels;
  const Store& store = matrix.store();
  const auto id_of = [&](int panel) { return panel_after(first, panel); };
  const auto address_of = [&](int panel) {
    return panel < whole.panels ? store.address(id_of(panel)) : whole.upcoming;
  };

  kernels::Product product = whole;
  product.weights = scratch;
  product.is_cached = matrix.widen == nullptr;
  for (int done = 0; done < whole.panels; done += product.panels) {
    product.panels = std::min(at_once, whole.panels - done);
    product.sums = whole.sums + done * kernels::kPanelRows;
    if (matrix.widen == nullptr) {
      product.upcoming = address_of(done + product.panels);
      (void)store.read(id_of(done), product.panels, scratch, product.upcoming);
    } else {
      for (int i = 0; i < product.panels; ++i) {
        const std::byte* next = address_of(done + i + 1);
        const std::byte* rest = next;
        const std::byte* narrow = store.read(id_of(done + i), 1, scratch + matrix.readied_bytes, rest);
        matrix.widen(narrow, matrix.columns, scratch + i * matrix.panel_bytes, next);
      }
      product.upcoming = scratch;  // Widening has prefetched the next panel already.
    }
    multiplier.multiply(product, thread);
  }
}

// Lets the kernel read the source itself, for as many of the product's panels as it can, and returns their count.
int multiply_unpacked(const Store& store, const KernelChoice& choice, kernels::Product product, PanelId first,
                      std::byte* scratch) {
  if (product.tokens > choice.row_tokens) return 0;
  product.weights = choice.multiply_rows != nullptr ? store.unpacked_rows(first, product.panels) : nullptr;
  if (product.weights != nullptr) {
    choice.multiply_rows(product);
    return product.panels;
  }
  if (choice.multiply_loose == nullptr) return 0;
  const int panels = std::exchange(product.panels, 1);
  const std::byte* afterwards = product.upcoming;
  product.weights = scratch;
  for (int done = 0; done < panels; ++done, product.sums += kernels::kPanelRows) {
    const std::optional<kernels::LooseRows> codes = store.read_scales(panel_after(first, done), scratch);
    if (!codes) return done;
    product.loose = *codes;
    product.upcoming = done + 1 < panels ? store.address(panel_after(first, done + 1)) : afterwards;
    choice.multiply_loose(product);
  }
  return panels;
}

}  // namespace

void multiply_piece(const Call& call, const Operator& matrix, const Piece& piece, int thread, float* sums,
                    const std::byte* upcoming) {
  call.job.between_steps(thread);  // Not later: whatever overtakes uses the same multiplier's buffers.
  const RouteGroup& group = piece.group;
  const topology::RowRange rows = piece.rows;
  std::array<const void*, kernels::kMaxTileTokens> inputs;
  const KernelChoice& choice = offer_inputs(call, matrix, group, thread, std::span(inputs).first(group.count));

  kernels::Product product{.weights = nullptr,
                           .panel_bytes = matrix.panel_bytes,
                           .panels = rows.count / kernels::kPanelRows,
                           .columns = matrix.columns,
                           .inputs = inputs.data(),
                           .tokens = group.count,
                           .sums = sums,
                           .upcoming = upcoming,
                           .expand = matrix.expand,
                           .prefetch = call.computation.prefetch};
  const PanelId first{piece.partition, group.expert, rows.first};
  if (upcoming == nullptr) product.upcoming = matrix.store().address(first);
  if (matrix.most_readied_panels == 0) {
    product.weights = matrix.store().read(first, product.panels, nullptr, product.upcoming);
    choice.multiplier->multiply(product, thread);
  } else {
    std::byte* scratch = call.workspace.panel_scratch(thread);
    const int done = multiply_unpacked(matrix.store(), choice, product, first, scratch);
    product.panels -= done;
    product.sums += done * kernels::kPanelRows;
    ready_and_multiply(matrix, *choice.multiplier, product, panel_after(first, done), scratch, thread);
  }
  scale_and_add_bias(call, matrix, group, rows, sums);
}

}  // namespace hostmoe::moe
