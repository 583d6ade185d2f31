#include "cpu_backend/moe/layout/speed_probe.hpp"

#include <algorithm>
#include <array>
#include <chrono>
#include <limits>
#include <vector>

#include "cpu_backend/runtime/job.hpp"

namespace hostmoe::moe {
namespace {

constexpr std::size_t kReadBytes = std::size_t{2} << 20;  // Each worker reads one huge page.

double seconds_taken(auto action) {
  const runtime::Clock::time_point start = runtime::Clock::now();
  action();
  return std::chrono::duration<double>(runtime::Clock::now() - start).count();
}

// Reading more than the caches hold would take gigabytes on a server, so a small buffer is evicted instead.
void evict(std::span<const std::byte> bytes) {
  for (std::size_t at = 0; at < bytes.size(); at += kCacheLineBytes) {
#if defined(__x86_64__)
    asm volatile("clflush %0" : : "m"(bytes[at]) : "memory");
#elif defined(__aarch64__)
    asm volatile("dc civac, %0" : : "r"(&bytes[at]) : "memory");
#endif
  }
}

// Like the kernels, it reads two streams and requests their lines early.
void read_ahead_of_use(std::span<const std::byte> bytes) {
  constexpr std::size_t kLead = 4096;
  const std::size_t half = bytes.size() / 2;
  for (std::size_t at = 0; at < half; at += kCacheLineBytes) {
    for (const std::byte* stream : {bytes.data(), bytes.data() + half}) {
      __builtin_prefetch(stream + std::min(at + kLead, half - 1));
      [[maybe_unused]] const std::byte used = static_cast<const volatile std::byte*>(stream)[at];
    }
  }
}

// In each round, one phase evicts a buffer for each worker, and the next reads them all at once. Each tile is timed on
// its own, so that waking the workers does not count.
class ReadJob final : public runtime::Job {
 public:
  explicit ReadJob(StoreHost& host) : Job(true) {
    for (int partition = 0; partition < std::ssize(host.partitions()); ++partition) {
      const std::size_t bytes = host.partitions()[partition].workers * kReadBytes;
      std::byte* first = memory_.emplace_back(host.allocate(partition, bytes, 0)).data();
      for (std::size_t at = 0; at < bytes; at += kReadBytes) buffers_.emplace_back(first + at, kReadBytes);
    }
    for (std::vector<double>& round : seconds_) round.resize(buffers_.size());
  }

  // Other programs make some tiles slow, and a worker that reads alone makes some fast. Medians leave out both.
  [[nodiscard]] double read_rate() {
    std::array<double, kRounds> typical{};
    for (int round = 0; round < kRounds; ++round) typical[round] = median_of(seconds_[round]);
    return kReadBytes / median_of(typical);
  }

 private:
  static constexpr int kRounds = 3;

  static double median_of(std::span<double> values) {
    const auto middle = values.begin() + (std::ssize(values) - 1) / 2;
    std::ranges::nth_element(values, middle);
    return *middle;
  }

  [[nodiscard]] const char* name() const override { return "measure"; }

  bool next_phase(runtime::Phase& phase) override {
    phase = {.runs = static_cast<int>(buffers_.size()), .local_only = true, .name = "measure"};
    return ++phase_ < 2 * kRounds;
  }

  void run_tile(runtime::TileId tile) override {
    const std::span<std::byte> buffer = buffers_[tile.index];
    if (phase_ % 2 == 1) {
      seconds_[phase_ / 2][tile.index] = seconds_taken([&] { read_ahead_of_use(buffer); });
      return;
    }
    constexpr std::size_t kStepBytes = std::size_t{64} << 10;
    for (std::size_t at = 0; at < buffer.size(); at += kStepBytes) {
      between_steps(tile.thread);
      // Pages that have never been written are all the same one.
      if (phase_ == 0) std::ranges::fill(buffer.subspan(at, kStepBytes), std::byte{1});
      evict(buffer.subspan(at, kStepBytes));
    }
  }

  std::vector<topology::Pages> memory_;
  std::vector<std::span<std::byte>> buffers_;
  std::array<std::vector<double>, kRounds> seconds_;
  int phase_ = -1;
};

// Multiplies one token by a small matrix of zeros, by the method that a layer would use. No kernel's time depends on
// the values. The fastest of several runs is one that found all in the cache, and that nothing interrupted.
double time_arithmetic(KernelChooser& chooser, Format format, Layout layout) {
  constexpr int kPanels = 4;
  constexpr int kRows = kPanels * kernels::kPanelRows;
  constexpr int kColumns = 2048;
  constexpr int kRuns = 8;
  const kernels::FormatInfo& source = kernels::format_info(format);
  HeldProjection held{.shape = {layout == Layout::widened ? &source.wide() : &source, kRows, kColumns, {{0, kRows}}}};
  const topology::Pages weights(sizeof(float) * kRows * kColumns, topology::PageSize::small);
  std::fill_n(weights.data(), kRows * held.shape.format->row_bytes(kColumns), std::byte{});
  const Residency residency(1, {});
  if (layout == Layout::in_place) {
    held.source = sources::source_of({format, {weights.data(), weights.size()}}, 1, kRows, kColumns);
  } else {
    held.store = std::make_shared<Store>(Store{held.shape, format, {}, nullptr, residency, {{weights.data(), 0}}});
  }
  const Operator matrix = chooser.make_operator(held, false, {.kernels = Kernels::builtin});
  const KernelChoice& choice = matrix.choices.back();
  const topology::Pages scratch(matrix.scratch_bytes(), topology::PageSize::small);
  const topology::Pages token(kColumns / kernels::kSliceColumns * choice.input->slice_bytes, topology::PageSize::small);
  choice.input->encode(std::vector(kColumns, 1.0F).data(), kColumns, token.data());

  const void* inputs = token.data();
  alignas(kCacheLineBytes) std::array<float, kernels::kSumsStride> sums{};
  double least = std::numeric_limits<double>::infinity();
  for (int run = 0; run < kRuns; ++run) {
    kernels::Product product{nullptr, matrix.panel_bytes, kPanels, kColumns, &inputs, 1, sums.data(), weights.data()};
    least = std::min(least, seconds_taken([&] { choice.method->multiply(product, {}, scratch.data(), 0); }));
  }
  return least / (kRows * kColumns);
}

}  // namespace

Speeds SpeedProbe::speeds() {
  const auto read_rate = [this] {
    return remembered(std::nullopt, [this] {
      ReadJob job(host_);
      host_.pool().run(job);
      job.rethrow();
      return job.read_rate();
    });
  };
  const auto arithmetic_seconds = [this](Format format, Layout layout) {
    return remembered(std::pair(format, layout), [&] { return time_arithmetic(chooser_, format, layout); });
  };
  return {read_rate, arithmetic_seconds};
}

double SpeedProbe::scratch_bytes() const { return static_cast<double>(kReadBytes * host_.pool().worker_count()); }

// The lock is not held while it measures, since a task that loads would then wait for it on a worker that is needed.
double SpeedProbe::remembered(Subject subject, const std::function<double()>& measure) {
  std::unique_lock lock(mutex_);
  if (const auto found = known_.find(subject); found != known_.end()) return found->second;
  lock.unlock();
  const double measured = measure();
  lock.lock();
  return known_.try_emplace(subject, measured).first->second;
}

}  // namespace hostmoe::moe
