#include "hostmoe/layer.hpp"

#include <utility>

#include "cpu_backend/moe/validate.hpp"
#include "cpu_backend/state.hpp"
#include "hostmoe/error.hpp"

namespace hostmoe {

Layer::Layer(std::shared_ptr<State> state) : state_(std::move(state)) {}
Layer::Layer(Layer&& other) noexcept = default;
Layer& Layer::operator=(Layer&& other) noexcept = default;
Layer::~Layer() = default;

Layer::State& Layer::state() const {
  if (!state_) throw Error(ErrorKind::invalid_argument, "this Layer has been moved from");
  return *state_;
}

// A stream's round may still read a source in place. Its owner must outlast that, and be released here, not on a
// worker.
Layer::State::~State() {
  if (!loaded->weights().is_in_place() || backend->origin.inherited() || backend->engine.pool().is_own_thread()) return;
  const std::shared_ptr<const void> owner = loaded->weights().source_owner();
  const std::weak_ptr<const moe::LoadedLayer> in_use = std::exchange(loaded, nullptr);
  while (!in_use.expired()) backend->engine.pool().wait_for_jobs();
}

detail::BackendState& Layer::State::usable_backend() const {
  backend->origin.check();
  return *backend;
}

void Layer::forward(const Batch& batch) const { state().usable_backend().run(*state_->loaded, batch); }

void Layer::forward_slots(const Batch& batch) const { state().usable_backend().run_slots(*state_->loaded, batch); }

Future Layer::submit(const Batch& batch) const {
  state().usable_backend().bridge.report_failure();
  moe::validate(batch);
  moe::Engine& engine = state_->backend->engine;
  Future::Call* call = nullptr;
  {
    const std::lock_guard lock(state_->calls_mutex);
    call = state_->free_calls != nullptr ? state_->free_calls : &state_->calls.emplace_front();
    state_->free_calls = call->next_free;
  }
  call->layer = state_;
  Future future(call);  // It gives the call back if the pool refuses the job.
  engine.pool().submit(call->job.emplace(engine.workspace(), state_->loaded->computation(), batch));
  return future;
}

void Layer::submit(const Batch& batch, Stream stream, const StreamCallOptions& options) const {
  enqueue(batch, stream, options);
}

void Layer::enqueue(const Batch& batch, Stream stream, const StreamCallOptions& options) const {
  state().usable_backend().bridge.enqueue(state_->loaded, batch, stream.handle, options);
}

void Layer::join(Stream stream) const { state().usable_backend().bridge.join(state_->loaded, stream.handle); }

void Layer::fetch(std::span<const int> experts) const {
  (void)state().usable_backend();
  state_->loaded->fetch(experts);
}

int Layer::expert_count() const { return state().loaded->experts(); }
int Layer::hidden_size() const { return state().loaded->hidden_size(); }
int Layer::intermediate_size() const { return state().loaded->intermediate_size(); }
std::size_t Layer::weight_bytes() const { return state().loaded->weights().bytes(); }
std::vector<std::uint64_t> Layer::expert_hits() const { return state().loaded->weights().residency().hits(); }

Experts Layer::unpack(int expert) const {
  (void)state().usable_backend();  // A child of fork() would see zeros in place of the weights.
  return state_->loaded->unpack(expert);
}

Future::Future() noexcept = default;
Future::Future(Call* call) noexcept : call_(call) {}
Future::Future(Future&& other) noexcept : call_(std::exchange(other.call_, nullptr)) {}

Future& Future::operator=(Future&& other) noexcept {
  Future previous(std::move(other));
  std::swap(call_, previous.call_);
  return *this;
}

Future::~Future() {
  if (call_ == nullptr || call_->layer->backend->origin.inherited()) return;
  const std::shared_ptr<Layer::State> layer = std::move(call_->layer);
  if (call_->job) layer->backend->engine.pool().wait(*call_->job);
  call_->job.reset();
  const std::lock_guard lock(layer->calls_mutex);
  call_->next_free = std::exchange(layer->free_calls, call_);
}

bool Future::ready() const {
  return call_ == nullptr || call_->job->done() || call_->layer->backend->origin.inherited();
}

void Future::wait() {
  if (call_ == nullptr) return;
  if (!call_->job->done()) call_->layer->usable_backend().engine.pool().wait(*call_->job);
  const Future finished(std::move(*this));
  finished.call_->job->rethrow();
}

}  // namespace hostmoe
