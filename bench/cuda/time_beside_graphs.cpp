// Times a decode graph on a backend that has nothing else, and on one that also holds 3,364 prefill graphs. The two
// take turns, so that a change in the machine's speed meets both.
#include <fmt/format.h>

#include <algorithm>
#include <cstdio>

#include "bench/cuda/prefill_graphs.hpp"
#include "bench/statistics.hpp"

namespace hostmoe::bench {
namespace {

class Decoder {
 public:
  Decoder(fixtures::Gpu& gpu, int threads, bool beside_prefill)
      : gpu_(gpu), backend_({.threads = threads, .graphs_share_staging = true}), model_(gpu, backend_) {
    const Batch batch = model_.batch(1);
    model_.upload(batch.hidden_states.data, std::vector<std::uint16_t>(PrefillGraphs::kShape.hidden));
    model_.upload(batch.expert_ids.data, std::vector{0});
    model_.upload(batch.router_weights.data, std::vector{1.0F});
    if (beside_prefill) {
      for (const int tokens : PrefillGraphs::sizes()) model_.capture_each_layer(tokens);
    }
    decode_ = model_.capture_decode();
  }

  // Several steps in a row, so that the workers are as warm as during decoding.
  void sample() {
    for (int step = 0; step < 5; ++step) {
      const Clock::time_point start = Clock::now();
      gpu_.launch(decode_, model_.stream);
      gpu_.synchronize(model_.stream);
      seconds_.push_back(seconds_since(start));
    }
    backend_.check_streams();
  }

  [[nodiscard]] double layer_microseconds() const { return median(seconds_) * 1e6 / PrefillGraphs::kLayers; }
  [[nodiscard]] std::size_t other_graphs() const { return model_.prefill.size(); }

 private:
  fixtures::Gpu& gpu_;
  Backend backend_;
  PrefillGraphs model_;
  fixtures::Gpu::Graph decode_;
  std::vector<double> seconds_;
};

void compare_decoders() {
  constexpr double kSeconds = 3;
  fixtures::Gpu gpu;
  const int threads = std::max(static_cast<int>(Backend().info().workers.size()) - 1, 1);  // This thread needs a core.
  Decoder alone(gpu, threads, false);
  Decoder beside(gpu, threads, true);
  for (const Clock::time_point start = Clock::now(); seconds_since(start) < kSeconds;) {
    alone.sample();
    beside.sample();
  }
  fmt::print("{}, {} threads; a decode graph takes {:.1f} us a layer alone, and {:.1f} beside {} prefill graphs\n",
             gpu.name(), threads, alone.layer_microseconds(), beside.layer_microseconds(), beside.other_graphs());
}

}  // namespace
}  // namespace hostmoe::bench

int main() try { hostmoe::bench::compare_decoders(); } catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
