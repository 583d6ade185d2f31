// Times whole calls of Layer::forward, with fresh routing and weights that do not fit the caches.
#pragma once

#include <algorithm>
#include <vector>

#include "bench/layer/ceilings.hpp"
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
  double error = 0;  // relative, against the reference

  // Each ceiling is the higher of one measured just before the calls and one just after.
  double read_bytes_per_second = 0;
  double peak_operations_per_second = 0;
  double drift = 1;  // The most by which two such measurements differ, as a factor.

  [[nodiscard]] double bandwidth_share() const { return weight_bytes_per_second / read_bytes_per_second; }
  [[nodiscard]] double arithmetic_share() const { return operations_per_second / peak_operations_per_second; }

  // Of the two, the one that would take longer alone.
  [[nodiscard]] bool is_bound_by_arithmetic() const { return arithmetic_share() > bandwidth_share(); }
  [[nodiscard]] double limit_share() const { return std::max(arithmetic_share(), bandwidth_share()); }

  // Quiet machines repeat their ceilings within a few percent.
  [[nodiscard]] bool is_steady() const { return drift < 1.25 && limit_share() < 1.1; }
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
  [[nodiscard]] Layout layout() const { return layers_.front().layout(); }
  [[nodiscard]] std::size_t layer_bytes() const { return layer_bytes_; }

 private:
  double check(fixtures::Workload& workload) const;
  [[nodiscard]] double peak_operations_per_second() const;

  Experts experts_;
  fixtures::Shape shape_;
  double tolerance_;
  std::size_t layer_bytes_ = 0;
  CeilingProbe probe_;
  std::vector<kernels::PeakLoop> peak_loops_;  // one for each projection
  std::vector<Layer> layers_;
  fixtures::Random random_{1};
};

}  // namespace hostmoe::bench
