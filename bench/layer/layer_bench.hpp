// Times whole calls of Layer::forward, with fresh routing and weights that do not fit the caches.
#pragma once

#include <vector>

#include "bench/layer/bandwidth.hpp"
#include "fixtures/synthetic.hpp"
#include "hostmoe/backend.hpp"

namespace hostmoe::bench {

struct LayerTiming {
  int tokens = 0;
  int calls = 0;
  double median_seconds = 0;
  double p99_seconds = 0;
  double weight_bytes_per_second = 0;  // each active expert counted once
  double operations_per_second = 0;
  double read_bytes_per_second = 0;  // the ceiling, measured just before
  double error = 0;                  // relative, against the reference
};

// Throws Error if the source and the packed weights would not fit the free memory together.
void check_fits_memory(fixtures::Shape shape, fixtures::Formats formats);

class LayerBench {
 public:
  LayerBench(Backend& backend, Experts experts, int top_k, const LayerOptions& options);

  // Throws Error, before timing anything, if the result is wrong.
  LayerTiming run(int tokens, int skipped_slots, double seconds);

  // A small layer is loaded several times, and calls take the copies in turn. In place there is only the source.
  [[nodiscard]] std::size_t copies() const { return layers_.size(); }
  [[nodiscard]] std::size_t layer_bytes() const { return layer_bytes_; }

 private:
  double check(fixtures::Workload& workload) const;

  Experts experts_;
  fixtures::Shape shape_;
  double tolerance_;
  std::size_t layer_bytes_ = 0;
  BandwidthProbe probe_;
  std::vector<Layer> layers_;
  fixtures::Random random_{1};
};

}  // namespace hostmoe::bench
