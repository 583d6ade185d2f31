#include "bench/cuda/handoff_bench.hpp"

#include <algorithm>

#include "base/errors.hpp"
#include "bench/statistics.hpp"
#include "fixtures/gpu.hpp"
#include "fixtures/synthetic.hpp"

namespace hostmoe::bench {
namespace {

constexpr int kLayers = 60;  // as in a large model, so that a step's own costs weigh what they do there

// One token through a layer that moves as many bytes as a real one, but computes so little that noise in the compute
// cannot hide the hand-off.
class HandoffContestant {
 public:
  HandoffContestant(fixtures::Gpu& gpu, const BackendOptions& options, const Experts& experts, fixtures::Workload& work)
      : gpu_(gpu),
        work_(work),
        backend_(options),
        layer_(backend_.load(experts, {.from_environment = FromEnvironment::nothing()})),
        stream_(gpu.new_stream()) {
    batch_ = {1,
              work.shape.top_k,
              {upload(work.hidden_states), DType::f32},
              {upload(work.expert_ids), DType::i32},
              {upload(work.router_weights), DType::f32},
              {upload(work.output), DType::f32}};
    graph_ = gpu.capture(stream_, [this] { enqueue_step(); });
    check();
    timing_ = {
        .gpu = gpu.name(), .handoff = options.handoff, .threads = static_cast<int>(backend_.info().workers.size())};
  }

  // Several steps of each kind in a row, so that the workers are as warm as during decoding.
  void sample() {
    const auto time = [](std::vector<double>& samples, auto step) {
      for (int i = 0; i < 5; ++i) samples.push_back(seconds_for(step) / kLayers);
    };
    time(blocking_, [this] {
      for (int layer = 0; layer < kLayers; ++layer) layer_.forward(work_.batch());
    });
    time(eager_, [this] {
      enqueue_step();
      gpu_.synchronize(stream_);
    });
    time(replayed_, [this] {
      gpu_.launch(graph_, stream_);
      gpu_.synchronize(stream_);
    });
    backend_.check_streams();
  }

  [[nodiscard]] HandoffTiming result(bool graph) const {
    HandoffTiming timing = timing_;
    timing.graph = graph;
    timing.layer_seconds = median(graph ? replayed_ : eager_);
    timing.compute_seconds = median(blocking_);
    return timing;
  }

 private:
  template <class T>
  void* upload(const std::vector<T>& values) {
    void* memory = gpu_.allocate(values.size() * sizeof(T));
    gpu_.copy(stream_, memory, values.data(), values.size() * sizeof(T));
    gpu_.synchronize(stream_);
    return memory;
  }

  void enqueue_step() const {
    for (int layer = 0; layer < kLayers; ++layer) {
      layer_.enqueue(batch_, stream_);
      layer_.join(stream_);
    }
  }

  void check() {
    std::vector<float> output(work_.output.size());
    gpu_.launch(graph_, stream_);
    gpu_.copy(stream_, output.data(), batch_.output.data, output.size() * sizeof(float));
    gpu_.synchronize(stream_);
    layer_.forward(work_.batch());
    if (output != work_.output) throw other_error("the stream's result differs from the blocking call's");
    std::ranges::fill(work_.output, 0.0F);
  }

  fixtures::Gpu& gpu_;
  fixtures::Workload& work_;
  Backend backend_;
  Layer layer_;
  Stream stream_;
  Batch batch_;
  fixtures::Gpu::Graph graph_;
  HandoffTiming timing_;
  std::vector<double> blocking_;
  std::vector<double> eager_;
  std::vector<double> replayed_;
};

}  // namespace

std::vector<HandoffTiming> time_handoffs(BackendOptions options, int hidden_size, int top_k, double seconds) {
  fixtures::Gpu gpu;
  const bool has_memory_operations = Backend(options).probe_cuda() == Handoff::memory_operations;
  fixtures::Random random(1);
  const fixtures::Shape shape{hidden_size, 32, top_k, top_k};
  const Experts experts = fixtures::random_experts(shape, {Format::q8_0, Format::q8_0, Format::q8_0}, random);
  fixtures::Workload work(shape, 1, random);
  std::fill(work.expert_ids.begin() + 1, work.expert_ids.end(), -1);

  std::vector<std::unique_ptr<HandoffContestant>> contestants;
  for (const Handoff handoff : {Handoff::memory_operations, Handoff::host_functions}) {
    options.handoff = handoff;
    if (handoff == Handoff::host_functions || has_memory_operations) {
      contestants.push_back(std::make_unique<HandoffContestant>(gpu, options, experts, work));
    }
  }
  const Clock::time_point start = Clock::now();
  do {
    for (const auto& contestant : contestants) contestant->sample();
  } while (seconds_since(start) < seconds);

  std::vector<HandoffTiming> timings;
  for (const auto& contestant : contestants) {
    for (const bool graph : {true, false}) timings.push_back(contestant->result(graph));
  }
  return timings;
}

}  // namespace hostmoe::bench
