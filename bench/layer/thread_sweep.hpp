// Recommends thread counts from timings of one layer with several.
#pragma once

#include <algorithm>
#include <cmath>
#include <map>
#include <optional>

#include "cpu_backend/moe/schedule/chunk.hpp"

namespace hostmoe::bench {

class ThreadSweep {
 public:
  // A batch counts as decoding up to so many tokens, which covers drafted ones.
  static constexpr int kDecodeTokens = moe::kShortChunkTokens;

  void add(int threads, int tokens, double seconds) {
    Mean& mean = (tokens <= kDecodeTokens ? decode_ : prompts_)[threads];
    mean.sum_of_logs += std::log(seconds);
    ++mean.count;
  }

  // Each is empty if no such batch was timed.
  [[nodiscard]] std::optional<int> for_decode() const { return recommend(decode_); }
  [[nodiscard]] std::optional<int> for_prompts() const { return recommend(prompts_); }

 private:
  struct Mean {
    double sum_of_logs = 0;
    int count = 0;

    [[nodiscard]] double seconds() const { return std::exp(sum_of_logs / count); }
  };

  // The fewest threads that come within the noise of the best leave the most cores to the runtime.
  static std::optional<int> recommend(const std::map<int, Mean>& by_threads) {
    constexpr double kNoise = 1.03;
    double best = HUGE_VAL;
    for (const auto& [threads, mean] : by_threads) best = std::min(best, mean.seconds());
    for (const auto& [threads, mean] : by_threads) {
      if (mean.seconds() <= kNoise * best) return threads;
    }
    return std::nullopt;
  }

  std::map<int, Mean> decode_;
  std::map<int, Mean> prompts_;
};

}  // namespace hostmoe::bench
