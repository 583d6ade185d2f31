#include "integrations/openmp.hpp"

#include <dlfcn.h>

#include <atomic>
#include <exception>
#include <thread>

namespace hostmoe::integrations {
namespace {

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
  if (!found()) return work();
  Region region{work};
  parallel_(Region::enter, &region, threads, 0);
  if (region.error) std::rethrow_exception(region.error);
}

}  // namespace hostmoe::integrations
