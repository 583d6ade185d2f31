#include "integrations/openmp.hpp"

#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>

#include <fstream>
#include <sstream>
#include <string>
#include <thread>

#include "integrations/team_call.hpp"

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
  TeamCall call;
  std::thread::id caller = std::this_thread::get_id();

  static void enter(void* self) noexcept {
    Region& region = *static_cast<Region*>(self);
    region.call.enter(std::this_thread::get_id() == region.caller);
  }
};

}  // namespace

// The first is libgomp's entry point, which LLVM's and Intel's runtimes offer too.
OpenMp::OpenMp(void* library)
    : parallel_(reinterpret_cast<decltype(parallel_)>(dlsym(library, "GOMP_parallel"))),
      team_size_(reinterpret_cast<decltype(team_size_)>(dlsym(library, "omp_get_max_threads"))) {}

// A runtime may leave a core or two to its other threads. But a launcher that gives each process one thread, as
// torchrun does, says nothing about the cores that the experts may have.
void OpenMp::run(const Backend& backend, int replaceable_workers, const std::function<void()>& work) const {
  if (!found() || may_have_lost_team()) return work();
  const int threads = team_size_();
  const bool is_crew = replaceable_workers > 0 && 4 * threads >= 3 * replaceable_workers;
  Region region{{backend, is_crew ? threads : 0, work}};
  parallel_(Region::enter, &region, 0, 0);
  region.call.rethrow();
}

}  // namespace hostmoe::integrations
