#include "hostmoe/crew.hpp"

#include "base/errors.hpp"
#include "cpu_backend/state.hpp"

namespace hostmoe {

struct __attribute__((visibility("hidden"))) Crew::State {
  std::shared_ptr<detail::BackendState> backend;
  runtime::Crew crew;
};

Crew::Crew(const Backend& backend, int size) {
  if (size < 1) throw invalid_argument("a crew needs 1 thread or more, not {}", size);
  runtime::WorkerPool& pool = backend.state().engine.pool();
  state_.reset(new State{backend.state_, pool.make_crew(size)});  // NOLINT(modernize-make-unique): it cannot be moved
}

Crew::Crew(Crew&& other) noexcept = default;
Crew& Crew::operator=(Crew&& other) noexcept = default;
Crew::~Crew() = default;

void Crew::lead(const std::function<void()>& calls) { state_->crew.lead(calls); }
void Crew::join() { state_->crew.join(); }

}  // namespace hostmoe
