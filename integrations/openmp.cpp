#include "integrations/openmp.hpp"

#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <exception>
#include <fstream>
#include <sstream>
#include <string>
#include <thread>

namespace hostmoe::integrations {
namespace {

// Whether the calling thread is the one that fork() copied. The kernel knows this even of a fork that came before this
// library was loaded: see `flags` in proc_pid_stat(5).
bool is_copy_from_fork() {
  constexpr unsigned kForkedWithoutExec = 0x40;
  constexpr int kFieldsBeforeFlags = 6;  // They count from the end of the program's name, which may hold anything.
  if (gettid() != getpid()) return false;
  std::string stat;
  std::getline(std::ifstream("/proc/self/stat"), stat, '\0');
  std::istringstream fields(stat.substr(stat.rfind(')') + 1));
  std::string skipped;
  for (int field = 0; field < kFieldsBeforeFlags; ++field) fields >> skipped;
  unsigned flags = 0;
  fields >> flags;
  return (flags & kForkedWithoutExec) != 0;
}

// libgomp keeps a team for each thread that has begun a region. A child of fork() gets the record of that team without
// its threads, and the next region waits for them for ever. There is no way to ask whether it has such a record.
enum class Team { unknown, whole, perhaps_lost };
thread_local Team own_team = Team::unknown;

[[gnu::constructor]] void notice_forks() {
  pthread_atfork(nullptr, nullptr, [] { own_team = Team::perhaps_lost; });
}

bool may_have_lost_team() {
  if (own_team == Team::unknown) own_team = is_copy_from_fork() ? Team::perhaps_lost : Team::whole;
  return own_team == Team::perhaps_lost;
}

struct Region {
  const std::function<void()>& work;
  std::thread::id caller = std::this_thread::get_id();
  std::atomic<int> finished = 0;
  std::exception_ptr error{};

  static void enter(void* self) noexcept {
    Region& region = *static_cast<Region*>(self);
    if (std::this_thread::get_id() != region.caller) return region.finished.wait(0);
    try {
      region.work();
    } catch (...) {
      region.error = std::current_exception();
    }
    region.finished = 1;
    region.finished.notify_all();
  }
};

}  // namespace

// That is libgomp's entry point, which LLVM's and Intel's runtimes offer too.
OpenMp::OpenMp(void* library) : parallel_(reinterpret_cast<decltype(parallel_)>(dlsym(library, "GOMP_parallel"))) {}

void OpenMp::run_while_team_sleeps(int threads, const std::function<void()>& work) const {
  if (!found() || may_have_lost_team()) return work();
  Region region{work};
  parallel_(Region::enter, &region, threads, 0);
  if (region.error) std::rethrow_exception(region.error);
}

}  // namespace hostmoe::integrations
