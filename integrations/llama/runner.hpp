// Computes the graphs of one llama.cpp context: chains as single calls, other products one by one, and the steps
// between those with ggml's CPU code.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "integrations/llama/chain.hpp"
#include "integrations/llama/ggml.hpp"
#include "integrations/openmp.hpp"

namespace hostmoe::llama {

class Runner {
 public:
  Runner();
  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;
  ~Runner();

  // Of ggml's team, not of our workers.
  void set_threads(int threads) { threads_ = threads; }

  // Throws on failure.
  void compute(ggml_cgraph& graph);

 private:
  void run_nodes(ggml_cgraph& graph, int first, int end);
  void run_steps(ggml_cgraph& graph, int first, int end);
  void run_chain(const Chain& chain, const ggml_tensor& output);
  void run_product(const ggml_tensor& node);

  // Dense copies, which last until the next.
  const float* gather_rows(const ggml_tensor& input, std::int64_t rows_per_token);
  const std::int32_t* gather_ids(const ggml_tensor& ids, int slots);
  const float* gather_router_weights(const Chain& chain);

  std::unique_ptr<ggml_backend, decltype(&ggml_backend_free)> cpu_;
  ggml_backend_set_n_threads_t set_cpu_threads_ = nullptr;
  integrations::OpenMp openmp_;
  int threads_ = 1;

  std::vector<Chain> chains_;
  std::vector<float> rows_;
  std::vector<std::int32_t> ids_;
  std::vector<float> router_weights_;
  std::vector<float> one_output_;

  std::uint64_t chains_run_ = 0;
  std::uint64_t products_run_ = 0;
};

}  // namespace hostmoe::llama
