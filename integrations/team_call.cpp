#include "integrations/team_call.hpp"

#include "settings/environment.hpp"

namespace hostmoe::integrations {

bool has_user_placed_workers() {
  return settings::read_as<int>("HOSTMOE_THREADS").value_or(0) != 0 || settings::read("HOSTMOE_CPUS") ||
         settings::read("HOSTMOE_NODES");
}

TeamCall::TeamCall(const Backend& backend, int crew_size, const std::function<void()>& work) : work_(work) {
  if (crew_size > 0) crew_.emplace(backend, crew_size);
}

void TeamCall::enter(bool leads) noexcept {
  if (!leads) return crew_ ? crew_->join() : is_finished_.wait(0);
  try {
    crew_ ? crew_->lead(work_) : work_();
  } catch (...) {
    error_ = std::current_exception();
  }
  if (crew_) return;
  is_finished_ = 1;
  is_finished_.notify_all();
}

void TeamCall::rethrow() const {
  if (error_) std::rethrow_exception(error_);
}

}  // namespace hostmoe::integrations
