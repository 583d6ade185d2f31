#include "integrations/llama/abi.hpp"

#include <vector>

#include "integrations/llama/ggml.hpp"
#include "integrations/llama/symbols.hpp"

namespace hostmoe::llama {
namespace {

constexpr int kIntType = 26;

// Returns the name of the first that is missing.
std::string find_functions(void* library) {
#define HOSTMOE_FIND(name, ...)                                           \
  ggml.name = find_function<decltype(ggml.name)>(library, "ggml_" #name); \
  if (ggml.name == nullptr) return "ggml_" #name;
  HOSTMOE_GGML_FUNCTIONS(HOSTMOE_FIND)
#undef HOSTMOE_FIND
  return {};
}

// No pointer is followed before a function of ggml's has vouched for it, or before it is known to lie in our memory.
// The tests are therefore in order, and each relies on those before it.
class Trial {
 public:
  bool tensors_fit() {
    if (!context_ || ggml.tensor_overhead() < sizeof(Tensor)) return false;
    Context* context = context_.get();
    Tensor* weights = ggml.new_tensor_3d(context, kFloatType, 8, 3, 5);
    Tensor* input = ggml.new_tensor_3d(context, kFloatType, 8, 1, 7);
    Tensor* ids = ggml.new_tensor_3d(context, kIntType, 2, 7, 1);
    product_ = ggml.mul_mat_id(context, weights, input, ids);
    view_ = ggml.view_1d(context, weights, 4, 16);
    const int flags = product_->flags;
    ggml.set_output(product_);
    return ids->type == kIntType && product_->ne == std::array<std::int64_t, 4>{3, 2, 7, 1} &&
           product_->nb == std::array<std::size_t, 4>{4, 12, 24, 168} &&
           product_->src == std::array<Tensor*, 10>{weights, input, ids} && product_->flags == (flags | kOutputFlag) &&
           flags != product_->flags && view_->view_src == weights && view_->view_offs == 16 &&
           view_->data == ggml.get_data(view_) && view_->name == ggml.get_name(view_);
  }

  bool operations_fit() {
    Context* context = context_.get();
    Tensor* scaled = ggml.scale_bias(context, product_, 2, 3);
    Tensor* clamped = ggml.clamp(context, scaled, 4, 5);
    gated_ = ggml.swiglu_oai(context, clamped, product_, 6, 7);
    const auto is = [](const Tensor* node, Op op, int first, float value) {
      return static_cast<unsigned>(node->op_number) < 512 && node->op() == op && node->parameters[first] == value &&
             node->parameters[first + 1] == value + 1;
    };
    return is(scaled, Op::scale, 0, 2) && is(clamped, Op::clamp, 0, 4) && is(gated_, Op::glu, 2, 6) &&
           ggml.op_desc(gated_) == std::string_view("SWIGLU_OAI") && product_->op() == Op::mul_mat_id;
  }

  bool graphs_fit() {
    Graph* graph = ggml.new_graph_custom(context_.get(), 16, false);
    const int flags = gated_->flags;
    ggml.build_forward_expand(graph, ggml.mul(context_.get(), gated_, product_));
    ggml.due_flag = gated_->flags ^ flags;
    return (ggml.due_flag == 0 || ggml.due_flag == kComputeFlag) && graph->node_count == ggml.graph_n_nodes(graph) &&
           graph->nodes == ggml.graph_nodes(graph) && graph->table_size < 256 && is_ours(graph->reader_counts) &&
           is_ours(graph->filled_bits) && is_ours(static_cast<const void*>(graph->keys)) &&
           graph->readers_of(product_) == 3 && graph->readers_of(gated_) == 1 &&
           ggml.graph_plan(graph, 3, nullptr).threads == 3;
  }

  // Each function is replaced in turn, and must then be what ggml calls. If the table differs, ggml's own still runs.
  bool buffers_fit() {
    static const void* seen = nullptr;
    alignas(64) std::array<std::byte, 64> bytes{};
    Tensor* tensor = ggml.new_tensor_3d(context_.get(), kFloatType, 4, 1, 1);
    Buffer* buffer = ggml.backend_cpu_buffer_from_ptr(bytes.data(), bytes.size());
    if (tensor->buffer != nullptr || buffer == nullptr) return false;
    tensor->buffer = buffer;
    tensor->data = bytes.data();
    const Buffer stock = *buffer;
    const auto reaches_ours = [&](auto Buffer::*function, auto call) {
      seen = nullptr;
      buffer->*function = [](Buffer* self, auto...) { seen = self; };
      call();
      *buffer = stock;
      return seen == buffer;
    };
    const bool fits = reaches_ours(&Buffer::fill, [&] { ggml.backend_tensor_memset(tensor, 0, 0, 4); }) &&
                      reaches_ours(&Buffer::write, [&] { ggml.backend_tensor_set(tensor, &bytes[32], 0, 4); }) &&
                      reaches_ours(&Buffer::read, [&] { ggml.backend_tensor_get(tensor, &bytes[32], 0, 4); });
    if (fits) buffer->free = [](Buffer*) { seen = nullptr; };
    ggml.backend_buffer_free(buffer);
    return fits && seen == nullptr;
  }

 private:
  // There is room after it for a whole table, too.
  [[nodiscard]] bool is_ours(const void* address) const {
    return std::less_equal<const void*>()(memory_.data(), address) &&
           std::less<const void*>()(address, &memory_[memory_.size() / 2]);
  }

  std::vector<std::max_align_t> memory_ = std::vector<std::max_align_t>(4096);
  ContextPointer context_{ggml.init({memory_.size() * sizeof memory_[0], memory_.data(), false}), ggml.free};
  Tensor* product_ = nullptr;
  Tensor* view_ = nullptr;
  Tensor* gated_ = nullptr;
};

}  // namespace

std::string bind_ggml(ComputeGraph compute) {
  const std::string missing = find_functions(library_at(reinterpret_cast<void*>(compute)));
  if (!missing.empty()) return "this ggml has no " + missing;
  Trial trial;
  if (!trial.tensors_fit()) return "this ggml lays out its tensors in a way that hostmoe does not know";
  if (!trial.operations_fit()) return "this ggml describes its operations in a way that hostmoe does not know";
  if (!trial.graphs_fit()) return "this ggml lays out its graphs in a way that hostmoe does not know";
  if (!trial.buffers_fit()) return "this ggml lays out its buffers in a way that hostmoe does not know";
  return {};
}

}  // namespace hostmoe::llama
