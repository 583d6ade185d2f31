#include "integrations/llama/router.hpp"

#include <vector>

#include "base/limits.hpp"

namespace hostmoe::llama {
namespace {

struct Copies {
  std::vector<std::byte> weights;
  std::vector<float> bias;
  std::vector<float> score_bias;
};

const Tensor* find_on_gpu(const Graph& graph, const std::string& name) {
  const Tensor* tensor = graph.find(name);
  const bool can_be_read = tensor != nullptr && tensor->op() == Op::none && tensor->buffer != nullptr &&
                           tensor->buffer->read != nullptr && ggml.is_contiguous(tensor);
  return can_be_read && !ggml.backend_buffer_is_host(tensor->buffer) ? tensor : nullptr;
}

template <class T>
std::vector<T> copy_of(const Tensor& tensor) {
  std::vector<T> copy(ggml.nbytes(&tensor) / sizeof(T));
  ggml.backend_tensor_get(&tensor, copy.data(), 0, ggml.nbytes(&tensor));
  return copy;
}

}  // namespace

void add_router(const Graph& graph, const Tensor& down_weights, Experts& experts) {
  const std::string_view name = down_weights.name;
  const std::string layer(name.substr(0, name.find("ffn_")));
  const Tensor* weights = find_on_gpu(graph, layer + "ffn_gate_inp.weight");
  if (weights == nullptr || weights->ne[0] != experts.hidden_size) return;
  const std::optional<Format> format = find_format(ggml.type_name(weights->type));
  const std::int64_t count = rows_in(*weights);
  if ((format != Format::f32 && format != Format::f16 && format != Format::bf16) || count < experts.count ||
      count > kMaxExperts)
    return;
  const auto values = [&](const char* role) {
    const Tensor* tensor = find_on_gpu(graph, layer + role);
    const bool fits = tensor != nullptr && tensor->type == kFloatType && values_in(*tensor) == count;
    return fits ? copy_of<float>(*tensor) : std::vector<float>();
  };
  const auto copies = std::make_shared<Copies>(
      Copies{copy_of<std::byte>(*weights), values("ffn_gate_inp.bias"), values("exp_probs_b.bias")});
  experts.router = {static_cast<int>(count),
                    {.format = format.value(), .data = copies->weights, .bias = copies->bias},
                    copies->score_bias};
  experts.owner = copies;
}

}  // namespace hostmoe::llama
