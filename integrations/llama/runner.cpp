#include "integrations/llama/runner.hpp"

#include <dlfcn.h>
#include <fmt/format.h>

#include <algorithm>
#include <exception>
#include <span>
#include <utility>

#include "integrations/llama/buffer.hpp"
#include "integrations/llama/buffer_state.hpp"

namespace hostmoe::llama {
namespace {

// The graph ends early, as the abort callback may ask.
struct Stopped {
  ggml_status status;
};

// The runtime that the library with this function was linked to, if any.
integrations::OpenMp openmp_of(void* function) {
  Dl_info found{};
  void* library = dladdr(function, &found) != 0 ? dlopen(found.dli_fname, RTLD_NOW | RTLD_NOLOAD) : nullptr;
  if (library == nullptr) return {};
  const integrations::OpenMp openmp(library);
  dlclose(library);
  return openmp;
}

bool is_due(const ggml_tensor& node) { return !computes_nothing(node) && (node.flags & GGML_TENSOR_FLAG_COMPUTE) != 0; }

// Whether the nodes take longer on one thread than waking ggml's team does.
bool need_team(std::span<ggml_tensor* const> nodes) {
  constexpr std::int64_t kValuesForTeam = 1 << 16;
  std::int64_t values = 0;
  for (const ggml_tensor* node : nodes) {
    if (!is_due(*node)) continue;
    constexpr ggml_op kCopies[] = {GGML_OP_CONT, GGML_OP_GET_ROWS, GGML_OP_REPEAT};
    // ggml looks up four times as many on one thread, so that would wake no team.
    values += ggml_nelements(node) / (node->op == GGML_OP_GET_ROWS ? 4 : 1);
    if (values >= kValuesForTeam || !(is_elementwise(*node) || std::ranges::count(kCopies, node->op) > 0)) return true;
  }
  return false;
}

// The products of the MoE cache's branch have -1 for the experts that the GPU computes, and otherwise the router's ids.
bool ids_agree(const WholeLayer& whole) {
  for (std::int64_t token = 0; whole.router_ids != nullptr && token < whole.ids->ne[1]; ++token) {
    for (std::int64_t slot = 0; slot < whole.ids->ne[0]; ++slot) {
      const std::int32_t id = *element<std::int32_t>(*whole.ids, slot, token);
      if (id != -1 && id != *element<std::int32_t>(*whole.router_ids, slot, token)) return false;
    }
  }
  return true;
}

bool overlap(const ggml_tensor& a, const ggml_tensor& b) {
  const auto first_a = reinterpret_cast<std::uintptr_t>(a.data);
  const auto first_b = reinterpret_cast<std::uintptr_t>(b.data);
  return first_a < first_b + ggml_nbytes(&b) && first_b < first_a + ggml_nbytes(&a);
}

}  // namespace

Runner::Runner(CpuBackend cpu, ggml_backend_set_n_threads_t set_cpu_threads)
    : cpu_(std::move(cpu)),
      set_cpu_threads_(set_cpu_threads),
      openmp_(openmp_of(reinterpret_cast<void*>(set_cpu_threads))) {}

Runner::~Runner() {
  if (whole_layers_run_ + products_run_ == 0) return;
  inform(fmt::format("ran {} whole layers and {} single products", whole_layers_run_, products_run_));
}

ggml_status Runner::compute(ggml_cgraph& graph) try {
  run_graph(graph);
  return GGML_STATUS_SUCCESS;
} catch (const Stopped& stopped) {
  return stopped.status;
} catch (const std::exception& error) {
  GGML_LOG_ERROR("hostmoe: %s\n", error.what());
  return GGML_STATUS_FAILED;
}

void Runner::run_graph(ggml_cgraph& graph) {
  whole_layers_.clear();
  for (int node = graph.n_nodes - 1; node >= 0; --node) {
    if (!is_due(*graph.nodes[node])) continue;
    if (std::optional<WholeLayer> whole = whole_layer_ending_at(graph, node)) {
      node = whole_layers_.emplace_back(std::move(*whole)).first_node;
    }
  }
  int next = 0;
  for (auto whole = whole_layers_.rbegin(); whole != whole_layers_.rend(); ++whole) {
    run_nodes(graph, next, whole->first_node);
    next = whole->first_node;
    if (!ids_agree(*whole)) continue;
    run_whole_layer(*whole, *graph.nodes[whole->last_node]);
    stop_if_asked();
    next = whole->last_node + 1;
  }
  run_nodes(graph, next, graph.n_nodes);
}

void Runner::run_nodes(ggml_cgraph& graph, int first, int end) {
  for (int node = first; node < end; ++node) {
    const ggml_tensor& product = *graph.nodes[node];
    if (product.op != GGML_OP_MUL_MAT_ID || !is_due(product)) continue;
    if (Weights* weights = has_float_rows(*product.src[1]) ? weights_of(*product.src[0]) : nullptr) {
      run_steps(graph, std::exchange(first, node + 1), node);
      run_product(product, *weights);
      stop_if_asked();
    } else if (is_models_experts(*product.src[0]) && !std::exchange(has_named_left_experts_, true)) {
      say(fmt::format("{} ({}, in a {} buffer) is left to ggml, as are all experts like it", product.src[0]->name,
                      ggml_type_name(product.src[0]->type), ggml_backend_buffer_name(product.src[0]->buffer)));
    }
  }
  run_steps(graph, first, end);
}

void Runner::run_steps(ggml_cgraph& graph, int first, int end) {
  const std::span nodes(graph.nodes + first, graph.nodes + end);
  if (std::ranges::none_of(nodes, [](const ggml_tensor* node) { return is_due(*node); })) return;
  ggml_cgraph steps = graph;  // ggml does not export its function for this
  steps.nodes = nodes.data();
  steps.n_nodes = end - first;
  const bool uses_team = threads_ != 1 && (threads_ == 0 || need_team(nodes));
  if (const auto workers = uses_team ? workers_.lock() : nullptr) workers->backend.share_cores(true);
  if (threads_ > 0) set_cpu_threads_(cpu_.get(), uses_team ? threads_ : 1);
  const ggml_status status = ggml_backend_graph_compute(cpu_.get(), &steps);
  if (threads_ > 0) set_cpu_threads_(cpu_.get(), threads_);
  if (uses_team) team_last_ran_ = std::chrono::steady_clock::now();
  if (status != GGML_STATUS_SUCCESS) throw Stopped{status};
}

void Runner::stop_if_asked() const {
  if (abort_callback_ != nullptr && abort_callback_(abort_data_)) throw Stopped{GGML_STATUS_ABORTED};
}

// Where a GPU computes all the rest, ggml's team stays asleep, and our workers may spin until the next call.
void Runner::on_workers(const Weights& weights, bool alternates_with_cpu, const std::function<void()>& call) {
  // This is longer than a token takes, so a team that runs once for each is always expected.
  constexpr std::chrono::milliseconds kTeamExpectedFor{200};
  const bool shares_cores = alternates_with_cpu || std::chrono::steady_clock::now() - team_last_ran_ < kTeamExpectedFor;
  workers_ = weights.workers();
  weights.workers()->backend.share_cores(shares_cores);
  shares_cores ? openmp_.run_while_team_sleeps(threads_, call) : call();
}

void Runner::run_whole_layer(const WholeLayer& whole, const ggml_tensor& output) {
  const std::shared_ptr<const Layer> layer = layers_beside(*whole.down).find_or_load(whole.recipe);
  const ggml_tensor& input = *whole.input;
  // ggml takes the input for dead after gate and up, and may have put the output over it.
  const bool usable = ggml_is_contiguous(&input) && !overlap(input, output);
  const Batch batch{.tokens = input.ne[2],
                    .top_k = whole.slots,
                    .hidden_states = usable ? static_cast<const float*>(input.data) : gather_rows(input, 1),
                    .expert_ids = gather_ids(*whole.ids, whole.slots),
                    .router_weights = whole.is_summed ? gather_router_weights(whole) : nullptr,
                    .output = static_cast<float*>(output.data)};
  // Our own device does not see the CPU backend's graphs, but an input in its memory was copied from another device.
  on_workers(*whole.recipe.down.weights, is_ours(*whole.down) && !is_ours(input),
             [&] { whole.is_summed ? layer->forward(batch) : layer->forward_slots(batch); });
  if (const ggml_tensor* factors = whole.pending_factors)
    std::fill_n(static_cast<float*>(factors->data), ggml_nelements(factors), 1.0F);
  ++whole_layers_run_;
}

void Runner::run_product(const ggml_tensor& node, Weights& weights) {
  const ggml_tensor& input = *node.src[1];
  const int slots = static_cast<int>(node.ne[1]);
  const int rows_per_token = input.ne[1] == 1 ? 1 : slots;
  const bool usable = ggml_is_contiguous(&input) && input.ne[1] == rows_per_token;
  Batch batch{.tokens = node.ne[2] * rows_per_token,
              .top_k = slots / rows_per_token,
              .hidden_states = usable ? static_cast<const float*>(input.data) : gather_rows(input, rows_per_token),
              .expert_ids = gather_ids(*node.src[2], slots),
              .output = static_cast<float*>(node.data)};

  const int projections = weights.projection_count();
  const std::int64_t width = node.ne[0] / projections;
  if (projections > 1) {
    one_output_.resize(width * ggml_nrows(&node));
    batch.output = one_output_.data();
  }
  weights.prepare();
  on_workers(weights, is_ours(*node.src[0]), [&] {
    for (int index = 0; index < projections; ++index) {
      weights.matrices(index).multiply(batch);
      for (std::int64_t row = 0; projections > 1 && row < ggml_nrows(&node); ++row) {
        std::copy_n(&one_output_[row * width], width, element<float>(node, index * width, row));
      }
    }
  });
  ++products_run_;
}

// With fewer rows than slots, a token's rows repeat.
const float* Runner::gather_rows(const ggml_tensor& input, std::int64_t rows_per_token) {
  rows_.resize(input.ne[0] * rows_per_token * input.ne[2]);
  for (std::int64_t row = 0; row < rows_per_token * input.ne[2]; ++row) {
    const float* values = element<float>(input, 0, row % input.ne[1], row / rows_per_token);
    std::copy_n(values, input.ne[0], &rows_[row * input.ne[0]]);
  }
  return rows_.data();
}

const std::int32_t* Runner::gather_ids(const ggml_tensor& ids, int slots) {
  ids_.clear();
  for (std::int64_t token = 0; token < ids.ne[1]; ++token) {
    for (int slot = 0; slot < slots; ++slot) ids_.push_back(*element<std::int32_t>(ids, slot, token));
  }
  return ids_.data();
}

const float* Runner::gather_router_weights(const WholeLayer& whole) {
  router_weights_.clear();
  for (std::int64_t token = 0; token < whole.ids->ne[1]; ++token) {
    for (int slot = 0; slot < whole.slots; ++slot) {
      router_weights_.push_back(whole.router_weights ? *element<float>(*whole.router_weights, 0, slot, token) : 1);
    }
  }
  return router_weights_.data();
}

}  // namespace hostmoe::llama
