#include "integrations/llama/runner.hpp"

#include <dlfcn.h>
#include <fmt/format.h>

#include <algorithm>

#include "integrations/llama/buffer.hpp"

namespace hostmoe::llama {
namespace {

// Fewer values take less time than waking ggml's team does.
constexpr std::int64_t kValuesForTeam = 1 << 16;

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

bool overlap(const ggml_tensor& a, const ggml_tensor& b) {
  const auto first_a = reinterpret_cast<std::uintptr_t>(a.data);
  const auto first_b = reinterpret_cast<std::uintptr_t>(b.data);
  return first_a < first_b + ggml_nbytes(&b) && first_b < first_a + ggml_nbytes(&a);
}

}  // namespace

Runner::Runner() : cpu_(ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr), ggml_backend_free) {
  if (!cpu_) throw Error("ggml has no CPU backend");
  void* set_threads = ggml_backend_reg_get_proc_address(
      ggml_backend_dev_backend_reg(ggml_backend_get_device(cpu_.get())), "ggml_backend_set_n_threads");
  if (set_threads == nullptr) throw Error("ggml's CPU backend takes no thread count");
  set_cpu_threads_ = reinterpret_cast<ggml_backend_set_n_threads_t>(set_threads);
  openmp_ = openmp_of(set_threads);
}

Runner::~Runner() {
  if (chains_run_ + products_run_ == 0) return;
  inform(fmt::format("ran {} whole layers and {} single products", chains_run_, products_run_));
}

void Runner::compute(ggml_cgraph& graph) {
  chains_.clear();
  for (int node = graph.n_nodes - 1; node >= 0; --node) {
    if (!is_due(*graph.nodes[node])) continue;
    if (std::optional<Chain> chain = chain_ending_at(graph, node)) {
      node = chains_.emplace_back(std::move(*chain)).first_node;
    }
  }
  int next = 0;
  for (auto chain = chains_.rbegin(); chain != chains_.rend(); ++chain) {
    run_nodes(graph, next, chain->first_node);
    run_chain(*chain, *graph.nodes[chain->last_node]);
    next = chain->last_node + 1;
  }
  run_nodes(graph, next, graph.n_nodes);
}

void Runner::run_nodes(ggml_cgraph& graph, int first, int end) {
  for (int node = first; node < end; ++node) {
    if (graph.nodes[node]->op != GGML_OP_MUL_MAT_ID) continue;
    run_steps(graph, first, node);
    if (is_due(*graph.nodes[node])) run_product(*graph.nodes[node]);
    first = node + 1;
  }
  run_steps(graph, first, end);
}

void Runner::run_steps(ggml_cgraph& graph, int first, int end) {
  std::int64_t values = 0;
  for (int node = first; node < end; ++node)
    values += is_due(*graph.nodes[node]) ? ggml_nelements(graph.nodes[node]) : 0;
  if (values == 0) return;
  set_cpu_threads_(cpu_.get(), values < kValuesForTeam ? 1 : threads_);
  ggml_cgraph steps = graph;  // ggml does not export its function for this
  steps.nodes += first;
  steps.n_nodes = end - first;
  if (ggml_backend_graph_compute(cpu_.get(), &steps) != GGML_STATUS_SUCCESS) throw Error("ggml's CPU backend failed");
}

void Runner::run_chain(const Chain& chain, const ggml_tensor& output) {
  const std::shared_ptr<const Layer> layer = layers_beside(*chain.down).find_or_load(chain.recipe);
  const ggml_tensor& input = *chain.input;
  // ggml takes the input for dead after gate and up, and may have put the output over it.
  const bool usable = ggml_is_contiguous(&input) && !overlap(input, output);
  const Batch batch{.tokens = input.ne[2],
                    .top_k = chain.summed_slots,
                    .hidden_states = usable ? static_cast<const float*>(input.data) : gather_rows(input, 1),
                    .expert_ids = gather_ids(*chain.ids, chain.summed_slots),
                    .router_weights = gather_router_weights(chain),
                    .output = static_cast<float*>(output.data)};
  // An input in our memory was copied from a GPU. Then ggml's team is asleep, and our workers may spin until the next.
  const bool shares_cores = !is_ours(input);
  chain.recipe.down.weights->backend().share_cores(shares_cores);
  if (shares_cores) {
    openmp_.run_while_team_sleeps(threads_, [&] { layer->forward(batch); });
  } else {
    layer->forward(batch);
  }
  ++chains_run_;
}

void Runner::run_product(const ggml_tensor& node) {
  Weights* weights = weights_of(*node.src[0]);
  if (weights == nullptr) throw Error(std::string(node.src[0]->name) + " is not in hostmoe's memory");
  const ggml_tensor& input = *node.src[1];
  const int slots = static_cast<int>(node.ne[1]);
  const int rows_per_token = input.ne[1] == 1 ? 1 : slots;
  const bool usable = ggml_is_contiguous(&input) && input.ne[1] == rows_per_token;
  Batch batch{.tokens = node.ne[2] * rows_per_token,
              .top_k = slots / rows_per_token,
              .hidden_states = usable ? static_cast<const float*>(input.data) : gather_rows(input, rows_per_token),
              .expert_ids = gather_ids(*node.src[2], slots),
              .output = static_cast<float*>(node.data)};

  const int projections = weights->projection_count();
  const std::int64_t width = node.ne[0] / projections;
  if (projections > 1) {
    one_output_.resize(width * ggml_nrows(&node));
    batch.output = one_output_.data();
  }
  openmp_.run_while_team_sleeps(threads_, [&] {
    for (int index = 0; index < projections; ++index) {
      const Matrices& matrices = weights->matrices(index);
      weights->backend().share_cores(true);
      matrices.multiply(batch);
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

const float* Runner::gather_router_weights(const Chain& chain) {
  router_weights_.clear();
  for (std::int64_t token = 0; token < chain.ids->ne[1]; ++token) {
    for (int slot = 0; slot < chain.summed_slots; ++slot) {
      router_weights_.push_back(chain.router_weights ? *element<float>(*chain.router_weights, 0, slot, token) : 1);
    }
  }
  return router_weights_.data();
}

}  // namespace hostmoe::llama
