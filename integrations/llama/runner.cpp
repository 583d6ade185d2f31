#include "integrations/llama/runner.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <deque>
#include <span>
#include <utility>

#include "integrations/llama/barrier.hpp"
#include "integrations/llama/buffers.hpp"
#include "integrations/llama/calls.hpp"
#include "integrations/team_call.hpp"

namespace hostmoe::llama {
namespace {

using Clock = std::chrono::steady_clock;

std::atomic<std::uint64_t> whole_layers_run;
std::atomic<std::uint64_t> single_products_run;
std::atomic<Clock::time_point> team_last_needed;

// The products of the MoE cache's branch have -1 for the experts that the GPU computes, and otherwise the router's ids.
bool ids_agree(const WholeLayer& whole) {
  for (std::int64_t token = 0; token < whole.ids->ne[1]; ++token) {
    for (std::int64_t slot = 0; slot < whole.ids->ne[0]; ++slot) {
      const std::int32_t id = *element<std::int32_t>(*whole.ids, slot, token);
      if (id != -1 && id != *element<std::int32_t>(*whole.router_ids, slot, token)) return false;
    }
  }
  return true;
}

// Whether the node can take longer on one thread than waking ggml's team does.
bool needs_team(const Tensor* node) {
  constexpr std::int64_t kValuesForTeam = 1 << 16;
  return node->op() == Op::other || node->op() == Op::mul_mat_id || values_in(*node) >= kValuesForTeam;
}

void name_left_experts(const Tensor& experts) {
  static std::atomic<bool> has_named_any = false;
  if (has_named_any.exchange(true)) return;
  say(fmt::format("{} ({}, in a {} buffer) is left to ggml, as are all experts like it", experts.name,
                  ggml.type_name(experts.type),
                  experts.buffer ? ggml.backend_buffer_name(experts.buffer) : "program's"));
}

// Collects the nodes that ggml is to run, and has it run them.
class Runner {
 public:
  Runner(ComputeGraph stock, Graph& graph, Plan& plan) : stock_(stock), graph_(graph), plan_(plan) {}

  int run() {
    std::vector<WholeLayer> layers;
    for (int node = graph_.node_count - 1; node >= 0; --node) {
      if (!is_due(*graph_.nodes[node])) continue;
      if (std::optional<WholeLayer> whole = whole_layer_ending_at(graph_, node))
        node = layers.emplace_back(std::move(*whole)).first_node;
    }
    int next = 0;
    for (auto whole = layers.rbegin(); whole != layers.rend(); ++whole) {
      add_nodes(std::exchange(next, whole->first_node), whole->first_node);
      if (whole->router_ids != nullptr) {
        if (const int status = compute(); status != kSuccess) return status;  // Those nodes make the ids.
        if (!ids_agree(*whole)) continue;
      }
      add_whole_layer(*whole);
      next = whole->last_node + 1;
    }
    add_nodes(next, graph_.node_count);
    return compute();
  }

 private:
  struct Step {
    std::shared_ptr<Workers> workers;
    std::function<void()> work;
    std::optional<integrations::TeamCall> call{};
  };

  static void enter_step(Tensor* /*node*/, int thread, int /*threads*/, void* step) {
    static_cast<Step*>(step)->call->enter(thread == 0);
  }

  static void adopt_barrier(Tensor* /*node*/, int /*thread*/, int threads, void* barrier) {
    GraphBarrier::adopt(*static_cast<std::shared_ptr<GraphBarrier>*>(barrier), threads);
  }

  void add_nodes(int first, int end) {
    for (Tensor* node : std::span(graph_.nodes + first, graph_.nodes + end)) {
      if (!is_due(*node)) continue;
      if (const std::shared_ptr<const Held> held = node->op() == Op::mul_mat_id ? held_for(*node) : nullptr) {
        add_step(held->workers, [this, held, node] {
          calls_.run_product(*held, *node);
          ++single_products_run;
        });
      } else {
        leave_to_ggml(node);
      }
    }
  }

  void leave_to_ggml(Tensor* node) {
    for (const Tensor* source : std::span(node->src).first(2)) {
      if (source == nullptr || owner_of(source).op() != Op::none || !is_models_experts(owner_of(source))) continue;
      Weights* weights = weights_of(owner_of(source));
      weights != nullptr ? weights->give_back(Weights::Reason::is_read_by_ggml) : name_left_experts(owner_of(source));
      is_on_ = is_on_ || (weights != nullptr && Workers::shared()->beat_ggml());
    }
    needs_team_ = needs_team_ || needs_team(node);
    nodes_.push_back(node);
  }

  void add_whole_layer(const WholeLayer& whole) {
    const Tensor* output = graph_.nodes[whole.last_node];
    const auto cached = layers_beside(*whole.down).find_or_load(graph_, *whole.down, whole.recipe);
    constexpr std::int64_t kMostDecodedTokens = 8;
    can_read_ahead_ = cached->has_router && whole.input->ne[2] <= kMostDecodedTokens;
    add_step(whole.recipe.down.held->workers, [this, cached, &whole, output] {
      calls_.run_whole_layer(cached->layer, whole, *output);
      ++whole_layers_run;
    });
  }

  void add_step(std::shared_ptr<Workers> workers, std::function<void()> work) {
    Step& step = steps_.emplace_back();
    step.workers = std::move(workers);
    step.work = std::move(work);
    nodes_.push_back(nullptr);
    is_on_ = true;
  }

  struct Threads {
    int count;
    bool are_crew;
  };

  // Where a GPU computes all the rest, our workers can do without ggml's team. They then spin until the next call, and
  // read its experts meanwhile, which ggml's threads cannot do.
  Threads choose_threads() {
    constexpr std::chrono::milliseconds kTeamExpectedFor{200};  // This is longer than a token takes.
    if (steps_.empty()) return {plan_.threads, false};
    Workers& workers = *steps_.front().workers;
    const Clock::time_point now = Clock::now();
    if (needs_team_ && plan_.threads > 1) team_last_needed = now;
    const bool is_team_expected = now - team_last_needed.load() < kTeamExpectedFor;
    const bool are_crew =
        !workers.were_placed && (is_team_expected || !can_read_ahead_ || !workers.can_replace_team(plan_.threads));
    workers.backend.share_cores(is_team_expected || are_crew);
    return {needs_team_ || are_crew ? plan_.threads : 1, are_crew};
  }

  int compute() {
    if (nodes_.empty()) return kSuccess;
    const Threads chosen = choose_threads();
    int threads = chosen.count;
    const ContextPointer context(ggml.init({(steps_.size() + 1) * ggml.tensor_overhead(), nullptr, true}), ggml.free);
    const auto custom_node = [&](CustomFunction function, void* argument) {
      Tensor* node =
          ggml.custom_4d(context.get(), kFloatType, 1, 1, 1, 1, nullptr, 0, function, kOnAllThreads, argument);
      node->flags |= ggml.due_flag;
      return node;
    };
    for (auto step = steps_.begin(); Tensor * &node : nodes_) {
      if (node != nullptr) continue;
      step->call.emplace(step->workers->backend, chosen.are_crew ? threads : 0, step->work);
      node = custom_node(enter_step, &*step++);
    }
    auto barrier = std::make_shared<GraphBarrier>();
    if (is_on_ && threads > 1 && GraphBarrier::may_replace_ggmls())
      nodes_.insert(nodes_.begin(), custom_node(adopt_barrier, &barrier));

    // ggml's graph has more to it than we know, so its own is used, with other nodes for a moment.
    Tensor** nodes = nodes_.data();
    int count = static_cast<int>(nodes_.size());
    const auto swap_ours_and_ggmls = [&] {
      std::swap(graph_.nodes, nodes);
      std::swap(graph_.node_count, count);
      std::swap(plan_.threads, threads);
    };
    swap_ours_and_ggmls();
    const int status = stock_(&graph_, &plan_);
    swap_ours_and_ggmls();
    barrier->end_graph();

    for (const Step& step : steps_) step.call->rethrow();
    steps_.clear();
    nodes_.clear();
    needs_team_ = can_read_ahead_ = false;
    return status;
  }

  ComputeGraph stock_;
  Graph& graph_;
  Plan& plan_;
  NodeCalls calls_;
  std::vector<Tensor*> nodes_;  // A null stands for the next of the steps.
  std::deque<Step> steps_;
  bool needs_team_ = false;
  bool can_read_ahead_ = false;
  bool is_on_ = false;  // The graph has experts that hostmoe holds, even if it leaves this batch to ggml.
};

bool reads_experts(const Tensor* node) {
  const Tensor* weights = node->src[0];
  return weights != nullptr && owner_of(weights).op() == Op::none && is_models_experts(owner_of(weights));
}

}  // namespace

int run_graph(ComputeGraph stock, Graph& graph, Plan& plan) {
  if (std::none_of(graph.nodes, graph.nodes + graph.node_count, reads_experts)) {
    if (!has_said_anything()) say("on, and waiting for routed experts that stay on the CPU");
    if (plan.threads > 1) team_last_needed = Clock::now();
    return stock(&graph, &plan);
  }
  try {
    const int status = Runner(stock, graph, plan).run();
    Workers::end_graph();
    return status;
  } catch (const std::exception& error) {
    say(error.what());
    return kFailure;
  }
}

Tally tally() { return {whole_layers_run, single_products_run}; }

}  // namespace hostmoe::llama
