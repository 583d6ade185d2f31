// ggml as a contestant, with the graph that llama.cpp builds for the experts. A configuration is the kind of buffer
// that holds the weights: CPU, or one that repacks them.
#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <ggml-cpp.h>
#include <ggml-cpu.h>
#include <strings.h>

#include <cstring>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "bench/compare/contestant.hpp"

namespace {

ggml_type find_type(const char* name) {
  for (int index = 0; index < GGML_TYPE_COUNT; ++index) {
    const auto type = static_cast<ggml_type>(index);
    if (ggml_blck_size(type) != 0 && strcasecmp(ggml_type_name(type), name) == 0) return type;
  }
  throw std::runtime_error("no such format");
}

ggml_backend_buffer_type_t find_buffer_type(const std::string& name) {
  if (name == "CPU") return ggml_backend_cpu_buffer_type();
  ggml_backend_reg_t cpu = ggml_backend_cpu_reg();
  const auto list = reinterpret_cast<ggml_backend_dev_get_extra_bufts_t>(
      ggml_backend_reg_get_proc_address(cpu, "ggml_backend_dev_get_extra_bufts"));
  for (ggml_backend_buffer_type_t* type = list(ggml_backend_reg_dev_get(cpu, 0)); *type != nullptr; ++type) {
    if (name == ggml_backend_buft_name(*type)) return *type;
  }
  throw std::runtime_error("not built for this CPU");
}

ggml_context_ptr new_context(int top_k) {
  const std::size_t tensors = 16 + 2 * top_k;
  return ggml_context_ptr(ggml_init({tensors * ggml_tensor_overhead() + ggml_graph_overhead(), nullptr, true}));
}

class GgmlContestant final : public Contestant {
 public:
  explicit GgmlContestant(const EngineLayer& from) : top_k_(from.top_k), model_(new_context(0)) {
    const ggml_type type = find_type(from.format);
    gate_ = ggml_new_tensor_3d(model_.get(), type, from.hidden, from.intermediate, from.experts);
    up_ = ggml_dup_tensor(model_.get(), gate_);
    down_ = ggml_new_tensor_3d(model_.get(), type, from.intermediate, from.hidden, from.experts);
    weights_.reset(ggml_backend_alloc_ctx_tensors_from_buft(model_.get(), find_buffer_type(from.configuration)));
    if (!weights_) throw std::runtime_error("out of memory");
    if (!ggml_backend_buffer_is_host(weights_.get()) && !repacks_experts())
      throw std::runtime_error("it does not repack this format on this CPU");
    fill(gate_, from.gate);
    fill(up_, from.up);
    fill(down_, from.down);
    ggml_backend_cpu_set_n_threads(backend_.get(), from.threads);
  }

  void prepare(const EngineCall& call) override {
    call_ = new_context(top_k_);
    ggml_context* context = call_.get();
    const std::int64_t hidden = gate_->ne[0];
    const auto over = [](const void* array, ggml_tensor* tensor) {
      tensor->data = const_cast<void*>(array);
      return tensor;
    };
    ggml_tensor* input = over(call.hidden_states, ggml_new_tensor_3d(context, GGML_TYPE_F32, hidden, 1, call.tokens));
    ggml_tensor* ids = over(call.expert_ids, ggml_new_tensor_2d(context, GGML_TYPE_I32, top_k_, call.tokens));
    ggml_tensor* shares = over(call.router_weights, ggml_new_tensor_3d(context, GGML_TYPE_F32, 1, top_k_, call.tokens));
    ggml_tensor* middle = ggml_swiglu_split(context, ggml_mul_mat_id(context, gate_, input, ids),
                                            ggml_mul_mat_id(context, up_, input, ids));
    ggml_tensor* slots = ggml_mul(context, ggml_mul_mat_id(context, down_, middle, ids), shares);
    ggml_tensor* sum = slots;
    for (int slot = 0; slot < top_k_ && top_k_ > 1; ++slot) {
      ggml_tensor* one = ggml_view_2d(context, slots, hidden, call.tokens, slots->nb[2], slot * slots->nb[1]);
      sum = slot == 0 ? one : ggml_add(context, sum, one);
    }
    graph_ = ggml_new_graph(context);
    ggml_build_forward_expand(graph_, over(call.output, sum));
    allocator_.reset(ggml_gallocr_new(ggml_backend_cpu_buffer_type()));
    ggml_gallocr_alloc_graph(allocator_.get(), graph_);
  }

  void run() override { ggml_backend_graph_compute(backend_.get(), graph_); }

 private:
  // As llama.cpp decides where to put a tensor.
  [[nodiscard]] bool repacks_experts() const {
    const ggml_context_ptr context = new_context(0);
    ggml_tensor* input = ggml_new_tensor_3d(context.get(), GGML_TYPE_F32, gate_->ne[0], 1, 1);
    ggml_tensor* ids = ggml_new_tensor_2d(context.get(), GGML_TYPE_I32, top_k_, 1);
    return ggml_backend_supports_op(backend_.get(), ggml_mul_mat_id(context.get(), gate_, input, ids));
  }

  // A repacking buffer takes a tensor only as a whole.
  void fill(ggml_tensor* tensor, const EngineMatrix& from) const {
    const bool in_place = ggml_backend_buffer_is_host(weights_.get());
    std::vector<std::byte> whole(in_place ? 0 : ggml_nbytes(tensor));
    std::byte* to = in_place ? static_cast<std::byte*>(tensor->data) : whole.data();
    for (std::int64_t expert = 0; expert < tensor->ne[2]; ++expert) {
      std::memcpy(to + expert * tensor->nb[2], from.rows + expert * from.expert_stride, tensor->nb[2]);
    }
    if (!in_place) ggml_backend_tensor_set(tensor, whole.data(), 0, whole.size());
  }

  int top_k_;
  ggml_backend_ptr backend_{ggml_backend_cpu_init()};
  ggml_context_ptr model_;
  ggml_backend_buffer_ptr weights_;
  ggml_tensor* gate_ = nullptr;
  ggml_tensor* up_ = nullptr;
  ggml_tensor* down_ = nullptr;
  ggml_context_ptr call_;
  ggml_gallocr_ptr allocator_;
  ggml_cgraph* graph_ = nullptr;
};

}  // namespace

std::unique_ptr<Contestant> make_contestant(const EngineLayer& layer) {
  return std::make_unique<GgmlContestant>(layer);
}
