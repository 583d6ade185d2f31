// Adds up what calls have done, for a layer or for all of a backend.
#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "base/rounding.hpp"
#include "hostmoe/counters.hpp"
#include "hostmoe/gpu_types.hpp"

namespace hostmoe::moe {

// What a user knows a layer by. Its strings are valid UTF-8, and have no folders of a path.
struct LayerName {
  std::string text{};   // Such as "model.gguf, layer 3".
  std::string model{};  // This is empty if it is not known.
  std::optional<int> number{};
};

// A backend sees only calls, so it tells these apart by what limits a call: reading weights, or arithmetic.
enum class Load { decoding, prompt };

struct Reading {
  Counters all{};  // The sum of the next two. A backend adds the counters that are not a layer's.
  Counters decoding{};
  Counters prompts{};
  GpuTierCounters gpu{};
};

// Sums of some of a struct's fields, to which any thread may add.
template <class Struct, std::uint64_t Struct::*... Fields>
class Sums {
 public:
  void add(const Struct& amounts) {
    for (std::size_t i = 0; i < kFields.size(); ++i) {
      if (amounts.*kFields[i] != 0) sums_[i].fetch_add(amounts.*kFields[i], std::memory_order_relaxed);
    }
  }

  [[nodiscard]] Struct read() const {
    Struct values;
    for (std::size_t i = 0; i < kFields.size(); ++i) values.*kFields[i] = sums_[i].load(std::memory_order_relaxed);
    return values;
  }

  static Struct sum_of(Struct first, const Struct& second) {
    ((first.*Fields += second.*Fields), ...);
    return first;
  }

 private:
  static constexpr std::array kFields{Fields...};
  std::array<std::atomic<std::uint64_t>, kFields.size()> sums_{};
};

using CallSums = Sums<Counters, &Counters::calls, &Counters::tokens, &Counters::bytes_read, &Counters::queued_ns,
                      &Counters::computing_ns, &Counters::look_ahead_calls, &Counters::look_ahead_guesses,
                      &Counters::look_ahead_hits>;
using GpuSums =
    Sums<GpuTierCounters, &GpuTierCounters::slots, &GpuTierCounters::cache_hits, &GpuTierCounters::cache_uploads,
         &GpuTierCounters::failed_uploads, &GpuTierCounters::streamed_experts>;

class alignas(kCacheLineBytes) Meter {
 public:
  // This is a backend's.
  Meter() = default;

  // This is a layer's. What is added to it goes to `total` too.
  Meter(std::shared_ptr<Meter> total, LayerName name)
      : total_(std::move(total)), name_(std::make_shared<const LayerName>(std::move(name))) {}

  void add(Load load, const Counters& call) {
    (load == Load::decoding ? decoding_ : prompts_).add(call);
    if (total_) total_->add(load, call);
  }

  void add(const GpuTierCounters& amounts) {
    gpu_.add(amounts);
    if (total_) total_->add(amounts);
  }

  [[nodiscard]] Reading read() const {
    const Counters decoding = decoding_.read();
    const Counters prompts = prompts_.read();
    return {CallSums::sum_of(decoding, prompts), decoding, prompts, gpu_.read()};
  }

  // It is shared, so that a trace can keep it after the layer has gone.
  [[nodiscard]] const std::shared_ptr<const LayerName>& name() const { return name_; }

 private:
  CallSums decoding_;
  CallSums prompts_;
  GpuSums gpu_;
  std::shared_ptr<Meter> total_;
  std::shared_ptr<const LayerName> name_;
};

}  // namespace hostmoe::moe
