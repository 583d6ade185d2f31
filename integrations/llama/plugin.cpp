// Where the preloaded library enters the plug-in. Until a ggml has been vouched for, its calls go on as in stock.
#include <atomic>

#include "integrations/llama/abi.hpp"
#include "integrations/llama/barrier.hpp"
#include "integrations/llama/loader.hpp"
#include "integrations/llama/runner.hpp"
#include "integrations/llama/symbols.hpp"
#include "integrations/llama/workers.hpp"
#include "settings/environment.hpp"

namespace hostmoe::llama {
namespace {

// An empty graph of our own is on its way through ggml's CPU backend.
enum class Sounding { none, sent, lost_on_the_way, arrived };
thread_local Sounding sounding = Sounding::none;

void say_off(const std::string& cause, std::string_view advice) {
  say("off, since " + cause + ". " + std::string(advice));
}

// The plug-in serves the first ggml that computes anything.
bool serves(ComputeGraph stock) {
  static const ComputeGraph first = stock;
  static const bool is_bound = [] {
    const std::string obstacle = bind_ggml(first);
    if (!obstacle.empty()) say_off(obstacle, "It runs as stock. A newer hostmoe or llama.cpp may fit.");
    return obstacle.empty();
  }();
  static std::atomic<bool> has_met_another = false;
  if (stock != first && !has_met_another.exchange(true))
    say_off("this is the process's second copy of ggml", "Run that model in a process of its own.");
  return stock == first && is_bound;
}

int compute_graph(ComputeGraph stock, Graph* graph, Plan* plan) {
  const bool is_served = serves(stock);
  if (sounding == Sounding::sent) {
    sounding = is_served ? Sounding::arrived : Sounding::lost_on_the_way;
  } else if (is_served) {
    return run_graph(stock, *graph, *plan);
  }
  return stock(graph, plan);
}

// Keeping experts from ggml's repacking would slow it down if its graphs did not come to us. So an empty one is sent.
// This also binds ggml, and until then nothing but opaque pointers may be used.
bool graphs_arrive_from(Device* cpu, void* library) {
  const auto start = find_function<GgmlBackend* (*)(Device*, const char*)>(library, "ggml_backend_dev_init");
  const auto compute = find_function<int (*)(GgmlBackend*, Graph*)>(library, "ggml_backend_graph_compute");
  const auto stop = find_function<void (*)(GgmlBackend*)>(library, "ggml_backend_free");
  const auto init = find_function<decltype(ggml.init)>(library, "ggml_init");
  const auto free = find_function<decltype(ggml.free)>(library, "ggml_free");
  const auto new_graph = find_function<decltype(ggml.new_graph_custom)>(library, "ggml_new_graph_custom");
  sounding = Sounding::sent;
  if (GgmlBackend* backend = start && compute && stop && init && free && new_graph ? start(cpu, nullptr) : nullptr) {
    const ContextPointer context(init({1 << 16, nullptr, true}), free);
    compute(backend, new_graph(context.get(), 1, false));
    stop(backend);
  }
  if (sounding == Sounding::sent) {
    say_off("this ggml's CPU backend is linked to call itself directly",
            "Use one of llama.cpp's release archives, or a build without -Bsymbolic.");
  }
  return std::exchange(sounding, Sounding::none) == Sounding::arrived;
}

bool supports_node(SupportsNode stock, const void* caller, Device* device, const Tensor* node) {
  // A model's first tensors, the embeddings, are always offered to the CPU. So no experts pass before this is set.
  static std::atomic<SupportsNode> served = nullptr;
  static std::atomic<SupportsNode> refused = nullptr;
  if (stock != served && stock != refused) {
    thread_local SupportsNode seen = nullptr;
    thread_local void* library = nullptr;
    if (std::exchange(seen, stock) != stock) library = library_at(reinterpret_cast<void*>(stock));
    const auto name_of = find_function<decltype(ggml.backend_dev_name)>(library, "ggml_backend_dev_name");
    if (name_of != nullptr && name_of(device) == kCpuName)
      (graphs_arrive_from(device, library) ? served : refused) = stock;
  }
  // NOLINTNEXTLINE(clang-analyzer-core.CallAndMessage): the preloaded library never passes null
  return stock == served ? answer_question(stock, caller, device, *node) : stock(device, node);
}

// A program need not free its model before it ends.
[[gnu::destructor]] void report_tally() {
  Workers::announce_now();
  const Tally done = tally();
  if (done.whole_layers + done.single_products == 0 || settings::read("HOSTMOE_VERBOSE") != "1") return;
  say("ran " + std::to_string(done.whole_layers) + " whole layers and " + std::to_string(done.single_products) +
      " single products");
}

}  // namespace
}  // namespace hostmoe::llama

const hostmoe::llama::Hooks hostmoe_llama_hooks = {hostmoe::llama::compute_graph, hostmoe::llama::supports_node,
                                                   hostmoe::llama::GraphBarrier::meet, hostmoe::llama::tally};
