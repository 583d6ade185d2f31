// ggml as a contestant, with the graph that llama.cpp builds for the experts. A configuration is the kind of buffer
// that gets a copy of the weights: CPU, or one that repacks them. These take experts that lie back to back in a mapped
// file, as llama.cpp does:
//   loader    It chooses the buffer as llama.cpp's loader does, and copies only into one that repacks.
//   mapped    The same without repacking.
//   products  That too, with only the nodes that the CPU gets beside a GPU. The output has a row for each slot.
#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <ggml-cpp.h>
#include <ggml-cpu.h>
#include <strings.h>

#include <algorithm>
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

ggml_backend_dev_t cpu_device() { return ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU); }

// In the order in which llama.cpp's loader tries them.
std::vector<ggml_backend_buffer_type_t> buffer_types(bool may_repack) {
  const auto list = reinterpret_cast<ggml_backend_dev_get_extra_bufts_t>(
      ggml_backend_reg_get_proc_address(ggml_backend_cpu_reg(), "ggml_backend_dev_get_extra_bufts"));
  std::vector<ggml_backend_buffer_type_t> types;
  for (auto* type = list(cpu_device()); may_repack && *type != nullptr; ++type) types.push_back(*type);
  types.push_back(ggml_backend_cpu_buffer_type());
  return types;
}

ggml_context_ptr new_context(int top_k) {
  const std::size_t tensors = 16 + 2 * top_k;
  return ggml_context_ptr(ggml_init({tensors * ggml_tensor_overhead() + ggml_graph_overhead(), nullptr, true}));
}

class GgmlContestant final : public Contestant {
 public:
  explicit GgmlContestant(const EngineLayer& from)
      : configuration_(from.configuration), top_k_(from.top_k), model_(new_context(0)) {
    const auto load = [&](const char* name, const EngineMatrix& matrix, int columns, int rows) {
      ggml_tensor* tensor = ggml_new_tensor_3d(model_.get(), find_type(from.format), columns, rows, from.experts);
      place(ggml_format_name(tensor, "blk.0.ffn_%s_exps.weight", name), matrix);
      return tensor;
    };
    gate_ = load("gate", from.gate, from.hidden, from.intermediate);
    down_ = load("down", from.down, from.intermediate, from.hidden);
    up_ = load("up", from.up, from.hidden, from.intermediate);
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
    ggml_tensor* output = ggml_mul_mat_id(context, down_, middle, ids);
    graph_ = ggml_new_graph(context);
    if (configuration_ != "products") output = sum_slots(ggml_mul(context, output, shares));
    ggml_build_forward_expand(graph_, over(call.output, output));
    allocator_.reset(ggml_gallocr_new(ggml_backend_cpu_buffer_type()));
    ggml_gallocr_alloc_graph(allocator_.get(), graph_);
  }

  void run() override { ggml_backend_graph_compute(backend_.get(), graph_); }

 private:
  ggml_tensor* sum_slots(ggml_tensor* slots) {
    std::vector<ggml_tensor*> terms;
    for (int slot = 0; slot < top_k_; ++slot) {
      terms.push_back(ggml_view_2d(call_.get(), slots, slots->ne[0], slots->ne[2], slots->nb[2], slot * slots->nb[1]));
      ggml_build_forward_expand(graph_, terms.back());
    }
    ggml_tensor* sum = top_k_ == 1 ? ggml_cont(call_.get(), terms[0]) : terms[0];
    for (int slot = 1; slot < top_k_; ++slot) sum = ggml_add(call_.get(), sum, terms[slot]);
    return sum;
  }

  // This is the question that llama.cpp's loader asks, and from which the plug-in learns what it may do.
  [[nodiscard]] bool can_hold(ggml_backend_buffer_type_t type, const ggml_tensor* tensor) const {
    const ggml_context_ptr context = new_context(0);
    const ggml_backend_buffer_ptr empty(ggml_backend_buft_alloc_buffer(type, 0));
    ggml_tensor* asked = ggml_set_name(ggml_dup_tensor(context.get(), tensor), tensor->name);
    asked->buffer = empty.get();
    ggml_tensor* input = ggml_new_tensor_3d(context.get(), GGML_TYPE_F32, asked->ne[0], 1, 1);
    ggml_tensor* ids = ggml_new_tensor_2d(context.get(), GGML_TYPE_I32, top_k_, 1);
    return ggml_backend_dev_supports_op(cpu_device(), ggml_mul_mat_id(context.get(), asked, input, ids));
  }

  void place(ggml_tensor* tensor, const EngineMatrix& from) {
    const bool never_repacks = configuration_ == "mapped" || configuration_ == "products";
    const bool is_from_file = never_repacks || configuration_ == "loader";
    auto types = buffer_types(!never_repacks);
    if (!is_from_file) std::erase_if(types, [&](auto each) { return configuration_ != ggml_backend_buft_name(each); });
    if (types.empty()) throw std::runtime_error("not built for this CPU");
    // With no GPU registered, the plug-in would take a question about the plain buffer alone for `--no-repack`.
    const auto type =
        std::ranges::find_if(types, [&](auto each) { return configuration_ == "products" || can_hold(each, tensor); });
    if (type == types.end()) throw std::runtime_error("it does not repack this format on this CPU");

    const bool is_mapped = is_from_file && ggml_backend_buft_is_host(*type);
    ggml_backend_buffer_t buffer =
        is_mapped ? ggml_backend_cpu_buffer_from_ptr(const_cast<std::byte*>(from.rows), ggml_nbytes(tensor))
                  : ggml_backend_buft_alloc_buffer(*type, ggml_backend_buft_get_alloc_size(*type, tensor));
    if (buffer == nullptr) throw std::runtime_error("out of memory");
    weights_.emplace_back(buffer);
    ggml_backend_buffer_set_usage(buffer, GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    ggml_backend_tensor_alloc(buffer, tensor, ggml_backend_buffer_get_base(buffer));
    if (!is_mapped) fill(tensor, from);
  }

  // A repacking buffer takes a tensor only as a whole.
  static void fill(ggml_tensor* tensor, const EngineMatrix& from) {
    if (from.expert_stride == tensor->nb[2]) return ggml_backend_tensor_set(tensor, from.rows, 0, ggml_nbytes(tensor));
    const bool in_place = ggml_backend_buffer_is_host(tensor->buffer);
    std::vector<std::byte> whole(in_place ? 0 : ggml_nbytes(tensor));
    std::byte* to = in_place ? static_cast<std::byte*>(tensor->data) : whole.data();
    for (std::int64_t expert = 0; expert < tensor->ne[2]; ++expert) {
      std::memcpy(to + expert * tensor->nb[2], from.rows + expert * from.expert_stride, tensor->nb[2]);
    }
    if (!in_place) ggml_backend_tensor_set(tensor, whole.data(), 0, whole.size());
  }

  std::string configuration_;
  int top_k_;
  ggml_backend_ptr backend_{ggml_backend_cpu_init()};
  ggml_context_ptr model_;
  std::vector<ggml_backend_buffer_ptr> weights_;
  ggml_tensor* gate_ = nullptr;
  ggml_tensor* up_ = nullptr;
  ggml_tensor* down_ = nullptr;
  ggml_context_ptr call_;
  ggml_gallocr_ptr allocator_;
  ggml_cgraph* graph_ = nullptr;
};

}  // namespace

void engine_start() { cpu_device(); }

std::unique_ptr<Contestant> make_contestant(const EngineLayer& layer) {
  return std::make_unique<GgmlContestant>(layer);
}
