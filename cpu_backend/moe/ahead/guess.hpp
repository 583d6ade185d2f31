// Guesses a layer's experts from the call of the layer before it, in steps that idle workers take.
//
// Hidden states change little from layer to layer, so the next router picks nearly the same experts from this layer's
// input as it will from its own. What differs is mostly this layer's output, and a drift that is the same for many
// tokens. Each layer learns both from the inputs that it then gets.
#pragma once

#include <atomic>
#include <optional>
#include <vector>

#include "cpu_backend/moe/ahead/packed_router.hpp"
#include "cpu_backend/runtime/wait_point.hpp"

namespace hostmoe::moe::ahead {

// A layer's router, and what it has learnt of how its input follows from the call before.
struct Predictor {
  PackedRouter router;
  std::vector<float> drift;

  // The earlier call's output counts by the quotient of these running sums, as in a fit by least squares.
  float output_times_error = 0;
  float output_squared = 0;

  [[nodiscard]] float output_gain() const { return output_squared > 0 ? output_times_error / output_squared : 0; }
};

// All layers of one hidden size share one, so that its arrays stay in the caches.
class Guess {
 public:
  struct Question {
    Predictor* called = nullptr;  // This is null if the layer that was called has no router.
    Predictor* next = nullptr;
    int tokens = 0;
    int top_k = 0;
    bool has_outputs = false;
    bool follows_last = false;  // The last question was about the very call that has now been made.
  };

  Guess(const kernels::KernelTable& table, int hidden_size);

  // A call writes these, and then asks. Both are [tokens, hidden_size]. No step may be under way meanwhile.
  [[nodiscard]] float* inputs() { return inputs_.data(); }
  [[nodiscard]] float* outputs() { return outputs_.data(); }
  void ask(const Question& question);

  // Any thread may ask this at any time.
  [[nodiscard]] bool has_step() const;

  // Takes a step if there is one, on any number of threads. Whoever finishes the last gets the experts.
  std::optional<Expectation> step();

  // Whoever shares a Guess counts here the threads that may be inside `step`.
  [[nodiscard]] std::atomic<int>& users() { return users_; }

 private:
  void learn(Predictor& predictor);
  void predict();

  const kernels::InputCodec& codec_;
  std::size_t hidden_size_;
  std::vector<float> inputs_;
  std::vector<float> outputs_;
  std::vector<float> predicted_;  // This and the next are of the last question's first token.
  std::vector<float> last_output_;
  float last_gain_ = 0;
  bool has_predicted_ = false;
  std::size_t encoded_stride_;
  topology::Pages encoded_;
  Question question_;

  // The first step predicts the input. Each of the others waits for that, and scores one panel.
  alignas(runtime::kContendedAlignment) std::atomic<int> steps_{0};
  std::atomic<int> taken_{0};
  std::atomic<int> finished_{0};
  std::atomic<int> users_{0};
};

}  // namespace hostmoe::moe::ahead
