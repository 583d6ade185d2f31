// Estimates what shared cache lines cost one token, by running the real pool, schedule and call on a simulated machine.
// The kernels are replaced by ones that only touch their activations and let the time of their weights pass.
#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <thread>
#include <vector>

#include "bench/lines/machine.hpp"
#include "bench/statistics.hpp"
#include "cpu_backend/moe/call/forward_job.hpp"
#include "cpu_backend/moe/loaded_layer.hpp"
#include "fixtures/synthetic.hpp"

namespace hostmoe::bench::lines {
namespace {

// Two EPYC 9654 read about 800 GB/s, and one of their cores 20.
constexpr const char* kTopology = "pack:2 [numa] l3:12 core:8 pu:1";
constexpr int kCacheCores = 8;
constexpr double kMachineBytesPerNanosecond = 800;
constexpr double kCoreBytesPerNanosecond = 20;

constexpr Format kFormat = Format::q4_0;
double bytes_per_nanosecond = 0;
kernels::InputCodec codec;

std::size_t encoded_bytes(int columns) { return columns / kernels::kSliceColumns * codec.slice_bytes; }

void encode(const float* /*values*/, int count, void* out) { touch(Access::store, out, encoded_bytes(count)); }

void multiply(const kernels::Product& product) {
  for (int token = 0; token < product.tokens; ++token) {
    touch(Access::load, product.inputs[token], encoded_bytes(product.columns));
  }
  const auto bytes = static_cast<double>(product.panels * product.panel_bytes);
  compute_for(nanoseconds(std::llround(bytes / bytes_per_nanosecond)));
}

void add_scaled(const float* values, float /*weight*/, int count, float* /*sums*/) {
  touch(Access::load, values, sizeof(float) * count);
}

struct Estimate {
  double misses;
  double waited_us;
  double call_us;
};

Estimate simulate(const kernels::KernelTable& table, int workers, fixtures::Shape shape) {
  bytes_per_nanosecond = std::min(kCoreBytesPerNanosecond, kMachineBytesPerNanosecond / workers);
  moe::Engine engine({.threads = workers,
                      .spin_budget = std::chrono::hours(1),
                      .on_worker_start = name_this_thread,
                      .topology = kTopology},
                     {table, ""});
  fixtures::Random random(1);
  const moe::LoadedLayer layer(engine, fixtures::random_experts(shape, {kFormat, kFormat, kFormat}, random),
                               {.kernels = Kernels::builtin});
  fixtures::Workload work(shape, 1, random);
  std::vector<Location> cores;
  for (const WorkerInfo& worker : engine.info().workers)
    cores.push_back({worker.node.value_or(0), worker.cpu / kCacheCores});

  // The first calls bring the caches into their steady state.
  constexpr int kWarmUpCalls = 3;
  constexpr int kCalls = 9;
  constexpr nanoseconds kGap = std::chrono::microseconds(100);
  std::vector<double> misses;
  std::vector<double> waits;
  std::vector<double> lengths;
  start_simulating(cores);
  for (int call = -kWarmUpCalls; call < kCalls; ++call) {
    compute_for(kGap);
    work.reroute(random);
    touch(Access::load, work.output.data(), sizeof(float) * shape.hidden);
    touch(Access::store, work.hidden_states.data(), sizeof(float) * shape.hidden);
    compute_for(kGap);
    take_path();
    const nanoseconds start = read_clock();
    moe::ForwardJob job(engine.workspace(), layer.computation(), work.batch());
    touch(Access::store, &job, sizeof job);
    engine.pool().run(job);
    job.rethrow();
    const Path path = take_path();
    if (call < 0) continue;
    misses.push_back(path.misses);
    waits.push_back(static_cast<double>(path.waited.count()) / 1e3);
    lengths.push_back(static_cast<double>((read_clock() - start).count()) / 1e3);
  }
  compute_for(kGap);
  stop_simulating();
  return {median(misses), median(waits), median(lengths)};
}

void report() {
  kernels::KernelTable table = *kernels::built_tables().front();
  const int format = kernels::format_info(kFormat).index;
  std::vector<kernels::FormatKernels> formats(format + 1, table.format(format));
  codec = {formats[format].usual.input->slice_bytes, encode, nullptr};
  formats[format].usual = {multiply, &codec, nullptr};
  table.own_formats = formats.data();
  table.add_scaled = add_scaled;

  fmt::print(
      "Simulated: one token on {}, with {}, {} and {} ns for a line from the same L3, the same node and the other\n\n",
      kTopology, kWithinCache.count(), kWithinNode.count(), kAcrossNodes.count());
  fmt::print("{:>14} {:>8} {:>7} {:>10} {:>8}\n", "H/I/experts", "workers", "misses", "waited us", "call us");
  for (const fixtures::Shape shape : {fixtures::Shape{2048, 768, 16, 8}, {2560, 640, 16, 3}}) {
    for (const int workers : {2, 8, 32, 96, 192}) {
      const Estimate estimate = simulate(table, workers, shape);
      fmt::print("{:>14} {:>8} {:>7.0f} {:>10.1f} {:>8.1f}\n",
                 fmt::format("{}/{}/{}", shape.hidden, shape.intermediate, shape.top_k), workers, estimate.misses,
                 estimate.waited_us, estimate.call_us);
    }
  }
}

}  // namespace
}  // namespace hostmoe::bench::lines

// A thread's stack, unlike the first one's, lies the same way on the cache lines in every run.
int main() { std::thread(hostmoe::bench::lines::report).join(); }

// So does each allocation. Which of them share a line would otherwise depend on the order in which threads have ended.
void* operator new(std::size_t bytes) {
  return std::aligned_alloc(hostmoe::kCacheLineBytes, hostmoe::round_up(bytes + 1, hostmoe::kCacheLineBytes));
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t /*bytes*/) noexcept { std::free(memory); }
