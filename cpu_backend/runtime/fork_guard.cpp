#include "cpu_backend/runtime/fork_guard.hpp"

#include <pthread.h>

#include "hostmoe/error.hpp"

namespace hostmoe::runtime {
namespace {

// How many forks lie between this process and the one that loaded the library. It changes while there is one thread.
unsigned forks = 0;

// At load: a first use could be cut in half by another thread's fork.
[[gnu::constructor]] void count_forks() {
  pthread_atfork(nullptr, nullptr, [] { ++forks; });
}

}  // namespace

ForkGuard::ForkGuard() : forks_(forks) {}

bool ForkGuard::inherited() const { return forks_ != forks; }

void ForkGuard::check() const {
  if (inherited()) throw Error("this backend's workers stayed in the parent process: create a Backend after fork()");
}

}  // namespace hostmoe::runtime
