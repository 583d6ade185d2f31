// A call that all threads of a runtime's parallel region enter. Those threads spin between regions, on the very cores
// that our workers need, so they either compute the call themselves or sleep through it.
#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <optional>

#include "hostmoe/backend.hpp"
#include "hostmoe/crew.hpp"

namespace hostmoe::integrations {

// Whether the environment says how many workers there are, or where. A runtime's threads could not honour that.
bool has_user_placed_workers();

// It serves once.
class TeamCall {
 public:
  // With a `crew_size` of 0, the workers compute. `work` must outlive this.
  TeamCall(const Backend& backend, int crew_size, const std::function<void()>& work);

  // The one thread that leads runs `work`.
  void enter(bool leads) noexcept;

  // Throws what `work` has thrown. All threads must have left.
  void rethrow() const;

 private:
  std::optional<Crew> crew_;
  const std::function<void()>& work_;
  std::atomic<int> is_finished_ = 0;
  std::exception_ptr error_;
};

}  // namespace hostmoe::integrations
