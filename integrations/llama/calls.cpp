#include "integrations/llama/calls.hpp"

#include <algorithm>

namespace hostmoe::llama {
namespace {

bool overlap(const Tensor& a, const Tensor& b) {
  const auto first_a = reinterpret_cast<std::uintptr_t>(a.data);
  const auto first_b = reinterpret_cast<std::uintptr_t>(b.data);
  return first_a < first_b + ggml.nbytes(&b) && first_b < first_a + ggml.nbytes(&a);
}

}  // namespace

void NodeCalls::run_whole_layer(const Layer& layer, const WholeLayer& whole, const Tensor& output) {
  const Tensor& input = *whole.input;
  // ggml takes the input for dead after gate and up, and may have put the output over it. A call allows that only if
  // the two are the very same array.
  const bool is_same_array = whole.is_summed && input.data == output.data;
  const bool usable = ggml.is_contiguous(&input) && (is_same_array || !overlap(input, output));
  const Batch batch{.tokens = input.ne[2],
                    .top_k = whole.slots,
                    .hidden_states = usable ? static_cast<const float*>(input.data) : gather_rows(input, 1),
                    .expert_ids = gather_ids(*whole.ids, whole.slots),
                    .router_weights = whole.is_summed ? gather_router_weights(whole) : nullptr,
                    .output = static_cast<float*>(output.data)};
  whole.is_summed ? layer.forward(batch) : layer.forward_slots(batch);
  if (const Tensor* factors = whole.pending_factors)
    std::fill_n(static_cast<float*>(factors->data), values_in(*factors), 1.0F);
}

void NodeCalls::run_product(const Held& weights, const Tensor& node) {
  const Tensor& input = *node.src[1];
  const int slots = static_cast<int>(node.ne[1]);
  const int rows_per_token = input.ne[1] == 1 ? 1 : slots;
  const bool usable = ggml.is_contiguous(&input) && input.ne[1] == rows_per_token;
  Batch batch{.tokens = node.ne[2] * rows_per_token,
              .top_k = slots / rows_per_token,
              .hidden_states = usable ? static_cast<const float*>(input.data) : gather_rows(input, rows_per_token),
              .expert_ids = gather_ids(*node.src[2], slots),
              .output = static_cast<float*>(node.data)};

  const int projections = static_cast<int>(weights.matrices.size());
  const std::int64_t width = node.ne[0] / projections;
  if (projections > 1) {
    one_output_.resize(width * rows_in(node));
    batch.output = one_output_.data();
  }
  for (int index = 0; index < projections; ++index) {
    weights.matrices[index].multiply(batch);
    for (std::int64_t row = 0; projections > 1 && row < rows_in(node); ++row) {
      std::copy_n(&one_output_[row * width], width, element<float>(node, index * width, row));
    }
  }
}

// With fewer rows than slots, a token's rows repeat.
const float* NodeCalls::gather_rows(const Tensor& input, std::int64_t rows_per_token) {
  rows_.resize(input.ne[0] * rows_per_token * input.ne[2]);
  for (std::int64_t row = 0; row < rows_per_token * input.ne[2]; ++row) {
    const float* values = element<float>(input, 0, row % input.ne[1], row / rows_per_token);
    std::copy_n(values, input.ne[0], &rows_[row * input.ne[0]]);
  }
  return rows_.data();
}

const std::int32_t* NodeCalls::gather_ids(const Tensor& ids, int slots) {
  ids_.clear();
  for (std::int64_t token = 0; token < ids.ne[1]; ++token) {
    for (int slot = 0; slot < slots; ++slot) ids_.push_back(*element<std::int32_t>(ids, slot, token));
  }
  return ids_.data();
}

const float* NodeCalls::gather_router_weights(const WholeLayer& whole) {
  router_weights_.clear();
  for (std::int64_t token = 0; token < whole.ids->ne[1]; ++token) {
    for (int slot = 0; slot < whole.slots; ++slot) {
      router_weights_.push_back(whole.router_weights ? *element<float>(*whole.router_weights, 0, slot, token) : 1);
    }
  }
  return router_weights_.data();
}

}  // namespace hostmoe::llama
