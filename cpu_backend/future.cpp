#include <utility>

#include "cpu_backend/state.hpp"

namespace hostmoe {

Future::Future() noexcept = default;
Future::Future(State* call) noexcept : call_(call) {}
Future::Future(Future&& other) noexcept : call_(std::exchange(other.call_, nullptr)) {}

Future& Future::operator=(Future&& other) noexcept {
  Future previous(std::move(other));
  std::swap(call_, previous.call_);
  return *this;
}

Future::~Future() {
  if (call_ == nullptr || call_->layer->backend->origin.inherited()) return;
  const std::shared_ptr<Layer::State> layer = std::move(call_->layer);
  if (call_->job != nullptr) layer->backend->engine.pool().wait(*call_->job);
  call_->job = nullptr;
  call_->forward.reset();
  call_->copy.reset();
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

bool Future::wait_for(std::chrono::nanoseconds timeout) const {
  if (ready()) return true;
  const auto now = runtime::Clock::now();
  call_->layer->backend->engine.pool().wait(*call_->job,
                                            now + std::clamp(timeout, {}, runtime::Clock::time_point::max() - now));
  return ready();
}

void Future::cancel() const {
  if (!ready()) call_->layer->backend->engine.pool().cancel(*call_->job);
}

}  // namespace hostmoe
