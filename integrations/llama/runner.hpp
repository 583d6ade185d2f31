// Computes the graphs of one backend of a llama.cpp context: whole layers as single calls, other products one by one,
// and the steps between those with ggml's CPU code.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "integrations/llama/ggml.hpp"
#include "integrations/llama/whole_layer.hpp"
#include "integrations/openmp.hpp"

namespace hostmoe::llama {

using CpuBackend = ggml_backend_ptr;

class Runner {
 public:
  // The backend and its function must be ggml's own, without our hook.
  Runner(CpuBackend cpu, ggml_backend_set_n_threads_t set_cpu_threads);
  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;
  ~Runner();

  // Of ggml's team, not of our workers.
  void set_threads(int threads) { threads_ = threads; }

  // It is asked after each of our calls, as ggml asks it after each node.
  void set_abort_callback(ggml_abort_callback callback, void* data) {
    abort_callback_ = callback;
    abort_data_ = data;
  }

  // Logs the cause of a failure.
  [[nodiscard]] ggml_status compute(ggml_cgraph& graph);

 private:
  void run_graph(ggml_cgraph& graph);
  void run_nodes(ggml_cgraph& graph, int first, int end);
  void run_steps(ggml_cgraph& graph, int first, int end);
  void stop_if_asked() const;
  void run_whole_layer(const WholeLayer& whole, const ggml_tensor& output);
  void run_product(const ggml_tensor& node, Weights& weights);
  void on_workers(const Weights& weights, bool alternates_with_cpu, const std::function<void()>& call);

  // Dense copies, which last until the next.
  const float* gather_rows(const ggml_tensor& input, std::int64_t rows_per_token);
  const std::int32_t* gather_ids(const ggml_tensor& ids, int slots);
  const float* gather_router_weights(const WholeLayer& whole);

  CpuBackend cpu_;
  ggml_backend_set_n_threads_t set_cpu_threads_;
  integrations::OpenMp openmp_;
  int threads_ = 0;  // Until llama.cpp has said, the backend keeps its own count.
  std::chrono::steady_clock::time_point team_last_ran_{};
  std::weak_ptr<Workers> workers_;
  ggml_abort_callback abort_callback_ = nullptr;
  void* abort_data_ = nullptr;

  std::vector<WholeLayer> whole_layers_;
  std::vector<float> rows_;
  std::vector<std::int32_t> ids_;
  std::vector<float> router_weights_;
  std::vector<float> one_output_;

  std::uint64_t whole_layers_run_ = 0;
  std::uint64_t products_run_ = 0;
  bool has_named_left_experts_ = false;
};

}  // namespace hostmoe::llama
