// time_experts FORMAT... times what ggml's scheduler gives the CPU beside a GPU: gate, up, the activation and
// down, on unrepacked weights in host memory. Stock and the plug-in take turns on the same weights.
#include <ggml-alloc.h>
#include <ggml-cpp.h>
#include <ggml-cpu.h>

#include <chrono>
#include <cstdio>
#include <thread>

#include "base/errors.hpp"
#include "bench/statistics.hpp"
#include "fixtures/synthetic.hpp"
#include "hostmoe/hostmoe.hpp"

namespace hostmoe::bench {
namespace {

constexpr fixtures::Shape kShape{2048, 768, 128, 8};  // This is Qwen3-30B-A3B's.
constexpr int kRounds = 15;
constexpr double kTurnSeconds = 0.03;
constexpr std::chrono::milliseconds kPause{15};  // Either side's threads have stopped spinning by then.

ggml_context_ptr make_context() {
  return ggml_context_ptr(ggml_init({16 * ggml_tensor_overhead() + ggml_graph_overhead(), nullptr, true}));
}

class Weights {
 public:
  Weights(Format format, fixtures::Random& random) {
    auto type = GGML_TYPE_F32;
    while (ggml_blck_size(type) == 0 || find_format(ggml_type_name(type)) != format) {
      type = static_cast<ggml_type>(type + 1);
      if (type == GGML_TYPE_COUNT) throw other_error("ggml has no such type");
    }
    gate = ggml_new_tensor_3d(context_.get(), type, kShape.hidden, kShape.intermediate, kShape.experts);
    up = ggml_dup_tensor(context_.get(), gate);
    down = ggml_new_tensor_3d(context_.get(), type, kShape.intermediate, kShape.hidden, kShape.experts);
    buffer_.reset(ggml_backend_alloc_ctx_tensors_from_buft(context_.get(), ggml_backend_cpu_buffer_type()));
    ggml_backend_buffer_set_usage(buffer_.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    const Experts experts = fixtures::random_experts(kShape, {format, format, format}, random);
    ggml_backend_tensor_set(gate, experts.gate.data.data(), 0, ggml_nbytes(gate));
    ggml_backend_tensor_set(up, experts.up.data.data(), 0, ggml_nbytes(up));
    ggml_backend_tensor_set(down, experts.down.data.data(), 0, ggml_nbytes(down));
  }

  // The plug-in knows experts by their names.
  void show_to_plugin(bool is_shown) const {
    for (ggml_tensor* tensor : {gate, up, down}) ggml_set_name(tensor, is_shown ? "exps.weight" : "hidden");
  }

  ggml_tensor* gate;
  ggml_tensor* up;
  ggml_tensor* down;

 private:
  ggml_context_ptr context_ = make_context();
  ggml_backend_buffer_ptr buffer_;
};

// Returns the plug-in's time over stock's. One in every `step` slots is used, and the rest have the id -1.
double compare(const Weights& weights, ggml_backend_t backend, int tokens, int step, fixtures::Random& random) {
  fixtures::Workload work(kShape, tokens, random);
  const ggml_context_ptr owner = make_context();
  ggml_context* context = owner.get();
  ggml_tensor* input = ggml_new_tensor_3d(context, GGML_TYPE_F32, kShape.hidden, 1, tokens);
  ggml_tensor* ids = ggml_new_tensor_2d(context, GGML_TYPE_I32, kShape.top_k, tokens);
  input->data = work.hidden_states.data();
  ids->data = work.expert_ids.data();
  ggml_tensor* activated = ggml_swiglu_split(context, ggml_mul_mat_id(context, weights.gate, input, ids),
                                             ggml_mul_mat_id(context, weights.up, input, ids));
  ggml_cgraph* graph = ggml_new_graph(context);
  ggml_build_forward_expand(graph, ggml_mul_mat_id(context, weights.down, activated, ids));
  const ggml_gallocr_ptr allocator(ggml_gallocr_new(ggml_backend_cpu_buffer_type()));
  ggml_gallocr_alloc_graph(allocator.get(), graph);

  const auto turn = [&](bool with_plugin) {
    weights.show_to_plugin(with_plugin);
    std::this_thread::sleep_for(kPause);
    return median(sample_for(kTurnSeconds, 3, [&] {
      work.reroute(random);
      for (std::size_t slot = 0; slot < work.expert_ids.size(); ++slot) {
        if (slot % step != 0) work.expert_ids[slot] = -1;
      }
      return seconds_for([&] {
        if (ggml_backend_graph_compute(backend, graph) != GGML_STATUS_SUCCESS) throw other_error("the graph failed");
      });
    }));
  };
  std::vector<double> ratios(kRounds);
  for (double& ratio : ratios) {
    const double stock = turn(false);
    ratio = turn(true) / stock;
  }
  return median(ratios);
}

void run(std::span<char*> formats) {
  const ggml_backend_ptr backend(ggml_backend_cpu_init());
  ggml_backend_cpu_set_n_threads(backend.get(), static_cast<int>(Backend().info().workers.size()));

  fixtures::Random random(1);
  fmt::print(
      "| Format | 1 token | 4 | 16 | 1 token, a quarter of the slots | 4 | 16 |\n|---|---|---|---|---|---|---|\n");
  for (const char* name : formats) {
    const std::optional<Format> format = find_format(name);
    if (!format) throw other_error("there is no format '{}'", name);
    const Weights weights(*format, random);
    fmt::print("| `{}` |", name);
    for (const int step : {1, 4}) {
      for (const int tokens : {1, 4, 16})
        fmt::print(" {:.2f} |", compare(weights, backend.get(), tokens, step, random));
    }
    fmt::print("\n");
  }
}

}  // namespace
}  // namespace hostmoe::bench

int main(int count, char** arguments) try {
  if (count < 2) throw hostmoe::other_error("usage: time_experts FORMAT...");
  hostmoe::bench::run({arguments + 1, arguments + count});
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
