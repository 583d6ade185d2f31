#include "bench/runtime/threads.hpp"

#include <unistd.h>

#include <algorithm>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <string>
#include <thread>

#include "bench/statistics.hpp"

namespace hostmoe::bench {
namespace {

double read_clock(clockid_t clock) {
  timespec time{};
  clock_gettime(clock, &time);
  return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
}

// The state follows the name, which is in brackets and may itself hold anything.
bool is_another_runnable(const std::filesystem::directory_entry& thread) {
  std::string status;
  std::getline(std::ifstream(thread.path() / "stat"), status);
  const std::size_t name_end = status.rfind(')');
  return name_end != std::string::npos && status.compare(name_end, 3, ") R") == 0 && std::stoi(status) != gettid();
}

}  // namespace

double cpu_seconds_of_others() { return read_clock(CLOCK_PROCESS_CPUTIME_ID) - read_clock(CLOCK_THREAD_CPUTIME_ID); }

void let_others_fall_asleep() {
  using std::filesystem::directory_iterator;
  const Clock::time_point start = Clock::now();
  while (std::any_of(directory_iterator("/proc/self/task"), directory_iterator(), is_another_runnable) &&
         seconds_since(start) < 1) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

}  // namespace hostmoe::bench
