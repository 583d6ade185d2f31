#include "cpu_backend/moe/ahead/guess.hpp"

#include <cmath>
#include <numeric>

#include "cpu_backend/runtime/thread_state.hpp"

namespace hostmoe::moe::ahead {
namespace {

float dot(std::span<const float> a, std::span<const float> b) {
  return std::transform_reduce(a.begin(), a.end(), b.begin(), 0.0F);
}

}  // namespace

Guess::Guess(const kernels::KernelTable& table, int hidden_size)
    : codec_(PackedRouter::input(table)),
      hidden_size_(hidden_size),
      inputs_(kShortChunkTokens * hidden_size_),
      outputs_(inputs_.size()),
      predicted_(round_up(hidden_size, kernels::kSliceColumns)),
      last_output_(hidden_size_),
      encoded_stride_(round_up(predicted_.size() / kernels::kSliceColumns * codec_.slice_bytes, kCacheLineBytes)),
      encoded_(kShortChunkTokens * encoded_stride_, topology::PageSize::small) {}

void Guess::ask(const Question& question) {
  question_ = question;
  question_.follows_last = std::exchange(has_predicted_, false) && question.follows_last;
  steps_.store(1 + question.next->router.panels(), std::memory_order_relaxed);
  taken_.store(0, std::memory_order_relaxed);
  finished_.store(0, std::memory_order_relaxed);
}

bool Guess::has_step() const {
  const int taken = taken_.load();
  return taken == 0 || (taken < steps_.load() && finished_.load() > 0);
}

std::optional<Expectation> Guess::step() {
  int step = taken_.load();
  if (!has_step() || !taken_.compare_exchange_strong(step, step + 1)) return std::nullopt;
  const runtime::DefaultFloatMode float_mode;
  PackedRouter& router = question_.next->router;
  if (step == 0) {
    if (question_.follows_last && question_.called != nullptr) learn(*question_.called);
    predict();
  } else {
    std::array<const void*, kShortChunkTokens> tokens{};
    for (std::size_t token = 0; token < tokens.size(); ++token)
      tokens[token] = encoded_.data() + token * encoded_stride_;
    router.score(step - 1, std::span(tokens).first(question_.tokens));
  }
  if (finished_.fetch_add(1) + 1 < steps_.load()) return std::nullopt;
  return router.pick(question_.tokens, question_.top_k);
}

void Guess::learn(Predictor& predictor) {
  constexpr float kRate = 0.05F;  // On Granite, rates from 0.05 to 0.1 guess equally well.
  const std::span<float> error = std::span(predicted_).first(hidden_size_);
  for (std::size_t i = 0; i < hidden_size_; ++i) error[i] = inputs_[i] - error[i];
  const float squared = dot(last_output_, last_output_);
  const float times_error = dot(last_output_, error) + last_gain_ * squared;
  // One infinity or NaN in either array shows here, and would otherwise spoil all later guesses.
  if (!std::isfinite(squared + times_error)) return;
  predictor.output_squared += kRate * (squared - predictor.output_squared);
  predictor.output_times_error += kRate * (times_error - predictor.output_times_error);
  for (std::size_t i = 0; i < hidden_size_; ++i) predictor.drift[i] += kRate * error[i];
}

// The first token comes last, so that it stays for learning.
void Guess::predict() {
  const std::vector<float>& drift = question_.next->drift;
  last_gain_ = question_.next->output_gain();
  for (std::size_t token = question_.tokens; token-- > 0;) {
    const float* input = &inputs_[token * hidden_size_];
    if (question_.has_outputs) {
      std::copy_n(&outputs_[token * hidden_size_], hidden_size_, last_output_.begin());
    } else {
      std::ranges::fill(last_output_, 0.0F);
    }
    for (std::size_t i = 0; i < hidden_size_; ++i) predicted_[i] = input[i] + last_gain_ * last_output_[i] + drift[i];
    codec_.encode(predicted_.data(), static_cast<int>(predicted_.size()), encoded_.data() + token * encoded_stride_);
  }
  has_predicted_ = true;
}

}  // namespace hostmoe::moe::ahead
