// Work that is worth doing only in place of spinning. Nobody is woken for it, and nobody waits for it to be finished.
#pragma once

#include "cpu_backend/runtime/stand_in.hpp"

namespace hostmoe::runtime {

class IdleWork {
 public:
  // Does a few microseconds of it at most, or returns false if there is none.
  virtual bool step(int worker, const StandIn& stand_in) noexcept = 0;

  // A worker calls this after its steps, before it does anything that could take long.
  virtual void rest(int worker) noexcept = 0;

 protected:
  ~IdleWork() = default;
};

}  // namespace hostmoe::runtime
