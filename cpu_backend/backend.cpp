#include "hostmoe/backend.hpp"

#include <utility>

#include "cpu_backend/state.hpp"
#include "hostmoe/error.hpp"

namespace hostmoe {

Backend::Backend(const BackendOptions& options) : state_(std::make_shared<State>(options)) {}

Backend::Backend(Backend&& other) noexcept = default;

Backend& Backend::operator=(Backend&& other) noexcept {
  Backend previous(std::move(other));
  std::swap(state_, previous.state_);
  return *this;
}

Backend::~Backend() {
  if (state_) state_->bridge.shut_down_with_workers();
}

Backend::State& Backend::state() const {
  if (!state_) throw Error("this Backend has been moved from");
  return *state_;
}

Layer Backend::load(const Experts& experts, const LayerOptions& options) {
  check_streams();
  return Layer(std::make_shared<Layer::State>(state_, experts, options));
}

BackendInfo Backend::info() const { return state().engine.info(); }

Handoff Backend::probe_cuda(int device) const { return state().bridge.probe(device); }

void Backend::check_streams() const { state().bridge.report_failure(); }

std::size_t Backend::workspace_bytes() const { return state().engine.workspace().bytes(); }

}  // namespace hostmoe
