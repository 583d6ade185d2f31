#include "python/binding/openmp.hpp"

#include <dlfcn.h>

#include <atomic>
#include <exception>
#include <thread>

namespace hostmoe::python {
namespace {

// A wheel carries a runtime of its own, to which a pragma might bind.
template <class Function>
Function* global_function(const char* name, std::atomic<Function*>& found) {
  static void* const process = dlopen(nullptr, RTLD_NOW);
  if (found.load() == nullptr) found = reinterpret_cast<Function*>(dlsym(process, name));
  return found;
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

void run_while_openmp_sleeps(const std::function<void()>& work) {
  // libgomp's entry point, which LLVM's and Intel's runtimes offer too.
  static std::atomic<void (*)(void (*body)(void*), void* argument, unsigned threads, unsigned flags)> found;
  const auto parallel = global_function("GOMP_parallel", found);
  if (parallel == nullptr) return work();
  Region region{work};
  parallel(Region::enter, &region, 0, 0);
  if (region.error) std::rethrow_exception(region.error);
}

}  // namespace hostmoe::python
