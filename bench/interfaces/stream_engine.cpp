// Layer::enqueue and Layer::join on arrays in a GPU's memory, with no option set, until the stream has passed the join.
#include <algorithm>
#include <optional>

#include "bench/compare/contestant.hpp"
#include "bench/interfaces/experts.hpp"
#include "fixtures/gpu.hpp"

namespace {

using namespace hostmoe;

struct Runtime {
  fixtures::Gpu gpu;
  Stream stream = gpu.new_stream();
  Backend backend;
};
std::optional<Runtime> runtime;

class StreamContestant final : public Contestant {
 public:
  StreamContestant(Runtime& on, const EngineLayer& from)
      : gpu_(on.gpu), stream_(on.stream), layer_(on.backend.load(bench::experts_of(from))), top_k_(from.top_k) {}

  void prepare(const EngineCall& call) override {
    const std::size_t slots = static_cast<std::size_t>(call.tokens) * top_k_;
    call_ = call;
    ids_ = gpu_.allocate_pinned<std::int32_t>(slots);  // They change with each call, and so need no upload.
    batch_ = {call.tokens,
              top_k_,
              upload(call.hidden_states, values()),
              ids_.data(),
              upload(call.router_weights, slots),
              upload(call.output, values())};
  }

  void run() override {
    std::copy_n(call_.expert_ids, ids_.size(), ids_.begin());
    layer_.enqueue(batch_, stream_);
    layer_.join(stream_);
    gpu_.synchronize(stream_);
  }

  void deliver() override {
    gpu_.copy(stream_, call_.output, batch_.output.data, values() * sizeof(float));
    gpu_.synchronize(stream_);
  }

 private:
  [[nodiscard]] std::size_t values() const { return static_cast<std::size_t>(call_.tokens) * layer_.hidden_size(); }

  float* upload(const float* from, std::size_t count) {
    auto* to = static_cast<float*>(gpu_.allocate(count * sizeof(float)));
    gpu_.copy(stream_, to, from, count * sizeof(float));
    gpu_.synchronize(stream_);
    return to;
  }

  fixtures::Gpu& gpu_;
  Stream stream_;
  Layer layer_;
  int top_k_;
  EngineCall call_{};
  std::span<std::int32_t> ids_;
  Batch batch_;
};

}  // namespace

void engine_start() { runtime.emplace(); }

std::unique_ptr<Contestant> make_contestant(const EngineLayer& layer) {
  return std::make_unique<StreamContestant>(runtime.value(), layer);
}
