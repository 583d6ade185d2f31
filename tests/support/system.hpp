// What the kernel knows of the workers, and a way to make it refuse things as a container does.
#pragma once

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <sys/prctl.h>

#include <cstdlib>
#include <fstream>
#include <set>
#include <thread>

#include "tests/support/common.hpp"

namespace hostmoe::test {

// Sets an environment variable for as long as it lives.
// NOLINTBEGIN(concurrency-mt-unsafe): no other thread reads the environment
class Variable {
 public:
  Variable(const char* name, const char* value) : name_(name) { setenv(name, value, 1); }
  Variable(const Variable&) = delete;
  Variable& operator=(const Variable&) = delete;
  ~Variable() { unsetenv(name_); }

 private:
  const char* name_;
};
// NOLINTEND(concurrency-mt-unsafe)

inline std::vector<std::filesystem::path> worker_folders() {
  std::vector<std::filesystem::path> folders;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    std::string name;
    std::ifstream(task.path() / "comm") >> name;
    if (name.starts_with("hostmoe-")) folders.push_back(task.path());
  }
  return folders;
}

inline std::vector<int> affinity_of(pid_t thread) {
  std::vector<int> cpus;
  cpu_set_t set;
  if (sched_getaffinity(thread, sizeof set, &set) != 0) return cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &set)) cpus.push_back(cpu);
  }
  return cpus;
}

inline void pin_this_thread(int cpu) {
  cpu_set_t set{};
  CPU_SET(cpu, &set);
  ASSERT_EQ(sched_setaffinity(0, sizeof set, &set), 0);
}

using Affinities = std::multiset<std::vector<int>>;

inline Affinities worker_affinities() {
  Affinities affinities;
  for (const auto& folder : worker_folders()) affinities.insert(affinity_of(std::stoi(folder.filename())));
  return affinities;
}

// The state, context switches and CPU time of every worker so far.
inline std::vector<std::string> worker_activity() {
  std::vector<std::string> lines;
  for (const auto& folder : worker_folders()) {
    std::string line;
    for (std::ifstream status(folder / "status"); std::getline(status, line);) {
      if (line.starts_with("State") || line.find("ctxt_switches") != std::string::npos) lines.push_back(line);
    }
    std::getline(std::ifstream(folder / "schedstat"), lines.emplace_back());
  }
  return lines;
}

inline void expect_workers_to_fall_silent() {
  using namespace std::chrono_literals;
  const auto running = [](const std::string& line) { return line.find("(running)") != std::string::npos; };
  for (int tries = 0; tries < 100 && std::ranges::any_of(worker_activity(), running); ++tries) {
    std::this_thread::sleep_for(50ms);
  }
  std::this_thread::sleep_for(100ms);
  const std::vector<std::string> before = worker_activity();
  std::this_thread::sleep_for(1s);
  ASSERT_FALSE(before.empty());
  EXPECT_TRUE(std::ranges::none_of(before, running));
  EXPECT_EQ(worker_activity(), before);
}

// From now on the kernel meets these calls with a SECCOMP_RET_ action, in this thread and in the threads that it
// starts.
inline void filter_calls(const std::vector<unsigned>& calls, unsigned action) {
  std::vector<sock_filter> filter = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr))};
  for (const unsigned call : calls) {
    filter.push_back(BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1));
    filter.push_back(BPF_STMT(BPF_RET | BPF_K, action));
  }
  filter.push_back(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW));
  const sock_fprog program{static_cast<unsigned short>(filter.size()), filter.data()};
  ASSERT_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
  ASSERT_EQ(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program), 0);
}

inline void refuse_calls(const std::vector<unsigned>& calls, unsigned error) {
  filter_calls(calls, SECCOMP_RET_ERRNO | error);
}

template <class Action>
void with_calls_refused(const std::vector<unsigned>& calls, unsigned error, Action action) {
  const std::jthread thread([&] {
    ASSERT_NO_FATAL_FAILURE(refuse_calls(calls, error));
    action();
  });
}

inline std::ptrdiff_t count_mentions(const std::vector<std::string>& lines, std::string_view words) {
  return std::ranges::count_if(lines, [&](const std::string& line) { return line.find(words) != std::string::npos; });
}

}  // namespace hostmoe::test
