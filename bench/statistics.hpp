// Timing actions, and summarizing the samples.
#pragma once

#include <algorithm>
#include <chrono>
#include <cmath>
#include <vector>

namespace hostmoe::bench {

using Clock = std::chrono::steady_clock;

inline double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

double seconds_for(auto action) {
  const Clock::time_point start = Clock::now();
  action();
  return seconds_since(start);
}

// Collects the results of `sample` until there are `fewest` of them and that many seconds have passed.
auto sample_for(double seconds, std::size_t fewest, auto sample) {
  std::vector<decltype(sample())> samples;
  for (const Clock::time_point start = Clock::now(); samples.size() < fewest || seconds_since(start) < seconds;)
    samples.push_back(sample());
  return samples;
}

// By nearest rank, of at least one sample.
inline double percentile(std::vector<double> samples, double percent) {
  const auto rank = static_cast<std::ptrdiff_t>(std::ceil(percent / 100 * static_cast<double>(samples.size())));
  const auto chosen = samples.begin() + std::max<std::ptrdiff_t>(rank - 1, 0);
  std::nth_element(samples.begin(), chosen, samples.end());
  return *chosen;
}

inline double median(const std::vector<double>& samples) { return percentile(samples, 50); }

}  // namespace hostmoe::bench
