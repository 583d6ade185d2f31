#pragma once

#include "hostmoe/require_cxx20.hpp"

#include <functional>
#include <memory>

#include "hostmoe/export.h"

namespace hostmoe {

class Backend;

/// Lets your own threads compute a call, while the workers stay asleep. It is for a runtime whose thread pool runs the
/// other layers on the same cores: no core changes hands, and the runtime's thread count and affinity apply.
///
/// A crew serves once. One thread leads it, and any others join it, before or after that. It must outlive all of them.
/// The output has the same bits as on the workers.
class HOSTMOE_API Crew {
 public:
  /// `size` is how many threads will come, the leader included. At most one computes for each of the backend's workers.
  Crew(const Backend& backend, int size);
  Crew(Crew&& other) noexcept;
  Crew& operator=(Crew&& other) noexcept;
  ~Crew();

  /// Runs `calls` on this thread. The crew computes the blocking calls that it makes on the backend, but not loads or
  /// background calls. Nothing waits for a thread that has not joined. Submitted calls go to the workers too. An
  /// exception from `calls` leaves it, so catch that inside an OpenMP region.
  void lead(const std::function<void()>& calls);

  /// Computes until `lead` has ended. A thread that is not needed sleeps until then, or returns at once.
  void join();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace hostmoe
