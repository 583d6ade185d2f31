#include "hostmoe/backend.hpp"

#include <thread>
#include <utility>

#include "base/errors.hpp"
#include "cpu_backend/moe/validate.hpp"
#include "cpu_backend/plugin_support.hpp"
#include "cpu_backend/state.hpp"

namespace hostmoe {
namespace {

// A child of fork() would wait for ever on threads and locks that exist only in the parent.
void delete_unless_inherited(const detail::BackendState* state) {
  if (!state->origin.inherited()) delete state;
}

}  // namespace

// Tasks finish first, with no lock held that their own calls might need.
void detail::BackendState::shut_down() {
  const runtime::NoThreadCancel no_cancel;
  const std::lock_guard lock(shutdown_mutex);
  if (std::exchange(is_shut_down, true)) return;
  watch.reset();
  engine.tasks().finish();
  bridge.shut_down_with_workers();
}

void detail::BackendState::run(const moe::LoadedLayer& layer, const Batch& batch, moe::Result result) {
  bridge.report_failure();
  layer.check(batch, result == moe::Result::sums);
  moe::ForwardJob job(engine.workspace(batch.background), layer.computation(), batch, {result});
  engine.pool().run(job);
  job.rethrow();
}

Matrices detail::BackendState::pack(const Backend& backend, const moe::GivenProjection& projection,
                                    const LayerOptions& options, const std::string& name) {
  backend.check_streams();
  moe::Engine& engine = backend.state_->engine;
  auto loaded = std::make_shared<const moe::LoadedLayer>(engine, projection,
                                                         engine.fill_in(options, moe::kObstaclesOfPack), name);
  return Matrices(std::make_unique<Matrices::State>(Matrices::State{backend.state_, std::move(loaded)}));
}

Matrices detail::pack_named(Backend& backend, const std::string& name, const Projection& projection, int count,
                            int outputs, int inputs, const LayerOptions& options) {
  return BackendState::pack(backend, moe::lone_projection(projection, count, outputs, inputs), options, name);
}

moe::LayoutAdvice detail::layout_advice_of(const Backend& backend) {
  return BackendState::of(backend).engine.layout_advice();
}

bool detail::may_look_ahead(const Backend& backend) { return BackendState::of(backend).engine.look_ahead() != nullptr; }

bool detail::is_looking_ahead(const Backend& backend) {
  const auto coordinator = BackendState::of(backend).engine.look_ahead();
  return coordinator && !coordinator->is_paused();
}

int detail::fast_workers(const Backend& backend) {
  const auto& seats = BackendState::of(backend).engine.placement().seats;
  return static_cast<int>(std::ranges::count(seats, false, &topology::Seat::slow));
}

void detail::stop_reading_ahead(const Backend& backend) {
  if (const auto coordinator = BackendState::of(backend).engine.look_ahead()) coordinator->forget_layers();
}

Backend::Backend(const BackendOptions& options) : state_(new State(options), delete_unless_inherited) {}

Backend::Backend(Backend&& other) noexcept = default;

Backend& Backend::operator=(Backend&& other) noexcept {
  Backend previous(std::move(other));
  std::swap(state_, previous.state_);
  return *this;
}

Backend::~Backend() {
  if (!state_ || state_->origin.inherited()) return;
  if (!state_->engine.pool().is_own_thread()) {
    state_->shut_down();
    return;
  }
  // A task has dropped the backend or called exit(), and its worker cannot wait for itself.
  State* state = state_.get();
  state->itself = std::move(state_);
  try {
    const runtime::SignalsBlocked blocked;
    std::thread([state] { std::exchange(state->itself, nullptr)->shut_down(); }).detach();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // Without a thread the state keeps itself. Its workers finish what they have, and sleep until the process ends.
  }
}

void Backend::shut_down() {
  if (state().engine.pool().is_own_thread()) throw invalid_argument("a task cannot shut down its own backend");
  state_->shut_down();
}

// It cancels without the shutdown's lock, so that it can hurry one that another thread has begun.
void Backend::cancel_and_shut_down() {
  if (!state().engine.pool().is_own_thread()) {
    state_->engine.tasks().cancel_all();
    state_->engine.pool().cancel_all();
  }
  shut_down();
}

void Backend::share_cores(bool shared) { state().engine.pool().share_cores(shared); }

TaskQueue Backend::queue() const {
  (void)state();
  return TaskQueue(state_);
}

Backend::State& Backend::state() const {
  if (!state_) throw invalid_argument("this Backend has been moved from");
  state_->origin.check();
  return *state_;
}

Layer Backend::load(const Experts& experts, const LayerOptions& options) {
  check_streams();
  return Layer(
      std::make_shared<Layer::State>(state_, experts, state_->engine.fill_in(options, moe::obstacles_of(experts))));
}

Matrices Backend::pack(const Projection& projection, int count, int outputs, int inputs, const LayerOptions& options) {
  return detail::pack_named(*this, {}, projection, count, outputs, inputs, options);
}

BackendInfo Backend::info() const { return state().engine.info(); }

Counters Backend::counters() const { return state().engine.counters(); }

void Backend::start_trace() { state().engine.pool().trace().start(); }
std::string Backend::stop_trace() { return state().engine.pool().trace().stop(); }

Handoff Backend::probe_cuda(int device) const { return state().bridge.probe(device); }

void Backend::check_streams() const { state().bridge.report_failure(); }

std::size_t Backend::workspace_bytes() const { return state().engine.workspace_bytes(); }

}  // namespace hostmoe
