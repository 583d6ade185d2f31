// A seccomp filter turns each futex call into a signal on the same thread. The handler counts it and makes the call
// itself, with a mark in the upper half of an argument of which the kernel reads only the lower.
#include "bench/runtime/futex_counter.hpp"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstddef>
#include <cstdint>

namespace hostmoe::bench {
namespace {

constexpr std::uint32_t kMark = 0x686D6F65;
std::atomic<std::int64_t> calls{0};

void count_and_repeat(int /*signal*/, siginfo_t* /*info*/, void* context) {
  mcontext_t& machine = static_cast<ucontext_t*>(context)->uc_mcontext;
#if defined(__x86_64__)
  const auto& r = machine.gregs;
  const std::array arguments = {r[REG_RDI], r[REG_RSI], r[REG_RDX], r[REG_R10], r[REG_R8], r[REG_R9]};
  auto& result = machine.gregs[REG_RAX];
#else
  const auto& arguments = machine.regs;
  auto& result = machine.regs[0];
#endif
  calls.fetch_add(1, std::memory_order_relaxed);
  const int saved_errno = errno;
  const std::uint64_t marked = static_cast<std::uint32_t>(arguments[1]) | std::uint64_t{kMark} << 32U;
  const long returned =
      syscall(SYS_futex, arguments[0], marked, arguments[2], arguments[3], arguments[4], arguments[5]);
  result = returned == -1 ? -errno : returned;
  errno = saved_errno;
}

void start_counting() {
  struct sigaction action {};
  action.sa_sigaction = count_and_repeat;
  action.sa_flags = SA_SIGINFO;
  std::array<sock_filter, 6> filter = {{
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_futex, 0, 3),
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, args[1]) + sizeof kMark),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, kMark, 1, 0),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_TRAP),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  }};
  const sock_fprog program{filter.size(), filter.data()};
  if (sigaction(SIGSYS, &action, nullptr) != 0 || prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 ||
      syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &program) != 0) {
    _exit(1);
  }
}

}  // namespace

std::optional<double> count_futex_calls(const std::function<void(const StartCounting&, const Finish&)>& experiment) {
  std::array<int, 2> ends{};
  if (pipe(ends.data()) != 0) return std::nullopt;
  const pid_t child = fork();
  if (child == 0) {
    try {
      experiment(start_counting, [&](double units) {
        const double ratio = static_cast<double>(calls.load()) / units;
        _exit(write(ends[1], &ratio, sizeof ratio) == sizeof ratio ? 0 : 1);
      });
    } catch (...) {
      _exit(1);
    }
    _exit(1);
  }
  close(ends[1]);
  double ratio = 0;
  const bool counted = read(ends[0], &ratio, sizeof ratio) == sizeof ratio;
  close(ends[0]);
  if (child > 0) waitpid(child, nullptr, 0);
  return counted ? std::optional(ratio) : std::nullopt;
}

}  // namespace hostmoe::bench
