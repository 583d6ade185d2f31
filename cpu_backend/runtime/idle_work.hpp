// Work that is worth doing only in place of spinning. Nobody is woken for it, and nobody waits for it to be finished.
#pragma once

namespace hostmoe::runtime {

class IdleWork {
 public:
  // Does a few microseconds of it at most, or returns false if there is none. `replaced` is the worker that sleeps
  // because another thread has its core, or kNobody.
  virtual bool step(int worker, int replaced) noexcept = 0;

  // A worker calls this after its steps, before it does anything that could take long.
  virtual void rest(int worker) noexcept = 0;

 protected:
  ~IdleWork() = default;
};

}  // namespace hostmoe::runtime
