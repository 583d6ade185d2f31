#include "hostmoe/layer.hpp"

#include <utility>

#include "base/errors.hpp"
#include "cpu_backend/state.hpp"

namespace hostmoe {

Layer::Layer(std::shared_ptr<State> state) : state_(std::move(state)) {}
Layer::Layer(Layer&& other) noexcept = default;
Layer& Layer::operator=(Layer&& other) noexcept = default;
Layer::~Layer() = default;

Layer::State& Layer::state() const {
  if (!state_) throw invalid_argument("this Layer has been moved from");
  return *state_;
}

// A stream's round may still read a source in place. Its owner must outlast that, and be released here, not on a
// worker.
Layer::State::~State() {
  if (!loaded->weights().is_in_place() || backend->origin.inherited() || backend->engine.pool().is_own_thread()) return;
  const std::shared_ptr<const void> owner = loaded->weights().source_owner();
  const std::weak_ptr<const moe::LoadedLayer> in_use = std::exchange(loaded, nullptr);
  while (!in_use.expired()) backend->engine.pool().wait_for_jobs();
  // A worker that held the last reference may not yet have stopped the others from reading ahead.
  if (const auto coordinator = backend->engine.look_ahead()) coordinator->forget_layers();
}

detail::BackendState& Layer::State::usable_backend() const {
  backend->origin.check();
  return *backend;
}

detail::BackendState& Layer::State::backend_for_change() const {
  if (usable_backend().engine.pool().is_own_thread())
    throw invalid_argument("a task cannot drop or load experts of its own backend");
  return *backend;
}

void Layer::forward(const Batch& batch) const {
  state().usable_backend().run(*state_->loaded, batch, moe::Result::sums);
}

void Layer::forward_slots(const Batch& batch) const {
  state().usable_backend().run(*state_->loaded, batch, moe::Result::slots);
}

// The future gives the call back, even if it never gets a job.
Future Layer::new_future() const {
  const std::lock_guard lock(state_->calls_mutex);
  Future::State* call = state_->free_calls != nullptr ? state_->free_calls : &state_->calls.emplace_front();
  state_->free_calls = std::exchange(call->next_free, nullptr);
  call->layer = state_;
  return Future(call);
}

Future Layer::submit(const Batch& batch) const {
  state().usable_backend().bridge.report_failure();
  state_->loaded->check(batch);
  moe::Engine& engine = state_->backend->engine;
  Future future = new_future();
  Future::State& call = *future.call_;
  call.job = &call.forward.emplace(engine.workspace(batch.background), state_->loaded->computation(), batch);
  engine.pool().submit(*call.job);
  return future;
}

Future Layer::write_experts(std::span<const MatrixCopy> copies) const {
  moe::Engine& engine = state().usable_backend().engine;
  Future future = new_future();
  Future::State& call = *future.call_;
  call.job = &call.copy.emplace(engine, state_->loaded->weights(), copies);
  engine.pool().submit(*call.job);
  return future;
}

CopyBytes Layer::copy_bytes(const MatrixCopy& copy) const {
  return moe::MatrixWriter(state().backend->engine.kernels(), state_->loaded->weights(), copy).bytes();
}

void Layer::drop_experts(std::span<const int> experts) {
  (void)state().backend_for_change();
  state_->loaded->drop_experts(experts);
}

void Layer::load_experts(const Experts& source, std::span<const int> experts) {
  moe::Engine& engine = state().backend_for_change().engine;
  state_->loaded->load_experts(engine, source, experts);
}

void Layer::enqueue(const Batch& batch, Stream stream, const StreamCallOptions& options) const {
  state().loaded->check(batch);
  if (batch.background || batch.adds_to_output)
    throw invalid_argument("a call on a stream cannot be in the background, or add to its output");
  state_->usable_backend().bridge.enqueue(state_->loaded, batch, stream.handle, options);
}

void Layer::join(Stream stream) const { state().usable_backend().bridge.join(state_->loaded, stream.handle); }

void Layer::fetch(std::span<const int> experts) const {
  (void)state().usable_backend();
  state_->loaded->fetch(experts);
}

void Layer::expect(std::span<const int> experts) const {
  (void)state().usable_backend();
  state_->loaded->expect(experts);
}

int Layer::expert_count() const { return state().loaded->experts(); }
int Layer::hidden_size() const { return state().loaded->hidden_size(); }
int Layer::intermediate_size() const { return state().loaded->intermediate_size(); }
std::size_t Layer::weight_bytes() const { return state().loaded->weights().bytes(); }
Layout Layer::layout() const { return state().loaded->layout(); }
std::size_t Layer::extra_bytes() const { return state().loaded->extra_bytes(); }
std::vector<std::uint64_t> Layer::expert_hits() const { return state().loaded->weights().residency().hits(false); }
std::vector<std::uint64_t> Layer::reset_expert_hits() { return state().loaded->weights().residency().hits(true); }
Counters Layer::counters() const { return state().loaded->computation().meter->read().all; }

Experts Layer::unpack(int expert) const {
  (void)state().usable_backend();  // A child of fork() would see zeros in place of the weights.
  return state_->loaded->unpack(expert);
}

}  // namespace hostmoe
