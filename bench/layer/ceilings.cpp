#include "bench/layer/ceilings.hpp"

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <span>
#include <thread>
#include <utility>

#include "base/rounding.hpp"
#include "bench/statistics.hpp"

namespace hostmoe::bench {
namespace {

constexpr int kPasses = 5;

// One load for each cache line moves all of it, and keeps more lines in flight than reading every byte would.
template <int Streams, int LinesAhead = 0>
void read_lines(std::span<const std::byte> buffer) {
  const std::size_t most = (buffer.size() / kCacheLineBytes - LinesAhead) / Streams;
  const std::size_t lines = (most - 1) | 1U;  // odd: streams in different cache sets
  const auto* words = reinterpret_cast<const volatile std::uint64_t*>(buffer.data());
  for (std::size_t line = 0; line < lines; ++line) {
    for (int stream = 0; stream < Streams; ++stream) {
      const std::size_t at = (stream * lines + line) * kCacheLineBytes;
      if constexpr (LinesAhead > 0) __builtin_prefetch(buffer.data() + at + LinesAhead * kCacheLineBytes);
      [[maybe_unused]] const std::uint64_t word = words[at / sizeof *words];
    }
  }
}

}  // namespace

template <class Action>
double CeilingProbe::on_all_workers(Action action) const {
  std::vector<Clock::time_point> starts(workers_.size());
  std::vector<Clock::time_point> ends(workers_.size());
  std::atomic<std::size_t> ready{0};
  {
    std::vector<std::jthread> threads;
    for (std::size_t index = 0; index < workers_.size(); ++index) {
      threads.emplace_back([&, index](const std::stop_token& stop) {
        (void)topology_.confine_this_thread({workers_[index].cpu});  // the backend has reported a refusal already
        ready.fetch_add(1);
        while (ready.load() < workers_.size() && !stop.stop_requested()) std::this_thread::yield();
        starts[index] = Clock::now();
        action(buffers_[index]);
        ends[index] = Clock::now();
      });
    }
    for (std::jthread& thread : threads) thread.join();
  }
  return std::chrono::duration<double>(std::ranges::max(ends) - std::ranges::min(starts)).count();
}

CeilingProbe::CeilingProbe(std::vector<WorkerInfo> workers) : workers_(std::move(workers)) {
  for (std::size_t i = 0; i < workers_.size(); ++i) buffers_.emplace_back(2 * uncached_bytes() / workers_.size());
  on_all_workers([](const topology::Pages& buffer) { std::fill_n(buffer.data(), buffer.size(), std::byte{1}); });
}

std::size_t CeilingProbe::uncached_bytes(const topology::Topology& topology) {
  constexpr std::size_t kTimesTheCache = 8;               // at most an eighth of the reads can then hit
  constexpr std::size_t kLeast = std::size_t{256} << 20;  // virtual machines misreport their caches
  return std::max(kTimesTheCache * topology.cache_bytes(), kLeast);
}

double CeilingProbe::operations_per_second(kernels::PeakLoop loop) const {
  constexpr int kRounds = 1'000'000;  // They take a few milliseconds, beside which starting the threads is nothing.
  std::vector<double> seconds(kPasses);
  for (double& pass : seconds) pass = on_all_workers([&](const topology::Pages& /*buffer*/) { loop(kRounds); });
  return static_cast<double>(loop(1)) * kRounds * static_cast<double>(workers_.size()) / median(seconds);
}

double CeilingProbe::read_bytes_per_second() const {
  // A server's caches can take gigabytes to defeat, so each pass reads only the next part of the buffers.
  constexpr std::size_t kLongestPart = std::size_t{64} << 20;
  const std::size_t parts = std::max<std::size_t>(buffers_[0].size() / kLongestPart, 1);
  const std::size_t part_bytes = buffers_[0].size() / parts / kCacheLineBytes * kCacheLineBytes;
  double best = 0;
  // Without the last, the kernels read faster than this ceiling on Ice Lake.
  for (const auto read : {read_lines<1>, read_lines<2>, read_lines<4>, read_lines<8>, read_lines<16, 16>}) {
    std::vector<double> seconds(kPasses);
    for (double& pass : seconds) {
      const std::size_t start = passes_++ % parts * part_bytes;
      pass = on_all_workers([&](const topology::Pages& buffer) { read({buffer.data() + start, part_bytes}); });
    }
    best = std::max(best, static_cast<double>(buffers_.size() * part_bytes) / median(seconds));
  }
  return best;
}

}  // namespace hostmoe::bench
