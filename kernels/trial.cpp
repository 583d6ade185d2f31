#include "kernels/trial.hpp"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <vector>

#include "kernels/rounding.hpp"

namespace hostmoe::kernels {
namespace {

struct alignas(kCacheLineBytes) Line {
  std::byte bytes[kCacheLineBytes];
};

class TrialRunner {
 public:
  TrialRunner(const TrialProduct& product, const Contender& contender)
      : product_(product),
        multiplier_(contender.multiplier),
        row_lines_(divide_up(product.columns / kSliceColumns * contender.input.slice_bytes, kCacheLineBytes)),
        encoded_(kMaxTileTokens * row_lines_) {
    const std::vector<float> ones(product.columns, 1);
    for (int token = 0; token < kMaxTileTokens; ++token) {
      contender.input.encode(ones.data(), product.columns, &encoded_[token * row_lines_]);
      inputs_[token] = &encoded_[token * row_lines_];
    }
  }

  double seconds(const std::byte* weights, int tokens) {
    const auto start = std::chrono::steady_clock::now();
    if (!multiplier_.take_inputs(std::span(inputs_).first(tokens), product_.thread)) return INFINITY;
    multiplier_.multiply({weights, product_.format.panel_bytes(product_.columns), kMaxTileRows / kPanelRows,
                          product_.columns, inputs_.data(), tokens, sums_.data(), weights, product_.expand},
                         product_.thread);
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

 private:
  const TrialProduct& product_;
  Multiplier& multiplier_;
  std::size_t row_lines_;
  std::vector<Line> encoded_;
  std::array<const void*, kMaxTileTokens> inputs_{};
  std::vector<float> sums_ = std::vector<float>(std::size_t{kMaxTileTokens} * kSumsStride);
};

}  // namespace

TrialResult time_trial(const TrialProduct& product, const Contender& builtin, const Contender& rival) {
  constexpr int kRounds = 4;  // The first warms the caches, and of the others one is likely to run undisturbed.
  const std::size_t bytes = kMaxTileRows / kPanelRows * product.format.panel_bytes(product.columns);
  const std::vector<Line> zeros(divide_up(bytes, kCacheLineBytes));  // Every format reads them as 0.
  TrialRunner ours(product, builtin);
  TrialRunner theirs(product, rival);
  TrialResult result{
      {{8, INFINITY, INFINITY}, {16, INFINITY, INFINITY}, {32, INFINITY, INFINITY}, {64, INFINITY, INFINITY}}};
  for (int round = 0; round < kRounds; ++round) {
    for (TrialTimes& times : result) {
      times.builtin_seconds = std::min(times.builtin_seconds, ours.seconds(zeros[0].bytes, times.tokens));
      times.rival_seconds = std::min(times.rival_seconds, theirs.seconds(zeros[0].bytes, times.tokens));
    }
  }
  return result;
}

std::optional<int> break_even(const TrialResult& times, std::size_t weight_bytes) {
  constexpr double kBytesPerSecond = 10e9;  // One core of a server reads about so much.
  constexpr double kClearWin = 0.85;        // A closer result may be noise, and is not worth a token's bits changing.
  const double reading = static_cast<double>(weight_bytes) / kBytesPerSecond;
  std::optional<int> fewest;
  for (auto each = times.rbegin(); each != times.rend(); ++each) {
    // The built-in kernels prefetch while they multiply. The rival does one after the other.
    if (!(each->rival_seconds + reading < kClearWin * std::max(each->builtin_seconds, reading))) break;
    fewest = each->tokens;
  }
  return fewest;
}

}  // namespace hostmoe::kernels
