// A child of fork() has copies of the parent's objects, locked or not, and none of its threads.
#pragma once

namespace hostmoe::runtime {

// Tells whether the object that holds it was made in another process, without a system call.
class ForkGuard {
 public:
  ForkGuard();

  [[nodiscard]] bool inherited() const;

  // Throws Error if inherited.
  void check() const;

 private:
  unsigned forks_;
};

}  // namespace hostmoe::runtime
