#include "cpu_backend/runtime/fork_guard.hpp"

#include <pthread.h>

#include "hostmoe/error.hpp"

namespace hostmoe::runtime {
namespace {

// How many forks lie between this process and the one that loaded the library. It needs no lock, because it
// changes only in a new child, which has one thread.
unsigned forks = 0;

// This runs when the library is loaded. Done at the first use instead, it could be cut in half by another thread's
// fork.
[[gnu::constructor]] void count_forks() {
  pthread_atfork(nullptr, nullptr, [] { ++forks; });
}

}  // namespace

ForkGuard::ForkGuard() : forks_(forks) {}

bool ForkGuard::inherited() const { return forks_ != forks; }

void ForkGuard::check() const {
  if (inherited())
    throw Error(ErrorKind::shut_down,
                "this backend's workers stayed in the parent process: create a Backend after fork()");
}

}  // namespace hostmoe::runtime
