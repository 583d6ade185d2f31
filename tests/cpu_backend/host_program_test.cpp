// A backend puts up with what its program does to threads and signals, and with the process's limits.
#include <fcntl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <csignal>
#include <latch>

#include "tests/support/system.hpp"
#include "topology/topology.hpp"

namespace hostmoe::test {
namespace {

using namespace std::chrono_literals;

class HostProgramTest : public testing::Test {
 protected:
  static constexpr Shape kShape{64, 64, 4, 2};

  // Returns what `action` returns in a child of fork(), or the negated signal that ends it. The alarm is for hangs.
  static int in_child(auto action) {
    const pid_t child = fork();
    if (child == 0) {
      alarm(60);
      _exit(action());
    }
    int status = 0;
    waitpid(child, &status, 0);
    return WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
  }

  Random random{11};
  Experts experts = random_experts(kShape, Format::f32, random);
  Workload work{kShape, 2, random};
};

TEST_F(HostProgramTest, AChildCanUseOneDnnWhileItsParentWasBuildingPrimitives) {
  const std::jthread loader([](const std::stop_token& stop) {
    Random own(1);
    for (int step = 0; !stop.stop_requested(); ++step) {
      const Shape shape{32 * (1 + step % 40), 32 * (1 + step % 7), 1, 1};
      (void)Backend({.threads = 1}).load(random_experts(shape, Format::bf16, own), {.kernels = Kernels::onednn});
    }
  });
  const Experts narrow = random_experts(kShape, Format::bf16, random);
  for (int child = 0; child < 20; ++child) {
    ASSERT_EQ(in_child([&] {
                Backend backend({.threads = 1});
                backend.load(narrow, {.kernels = Kernels::onednn}).forward(work.batch());
                return work.error(narrow) < 0.01 ? 0 : 1;
              }),
              0);
  }
}

TEST_F(HostProgramTest, NoWorkerTakesASignalThatTheProgramBlocksLater) {
  EXPECT_EQ(in_child([] {
              const Backend backend({.threads = 3});
              sigset_t awaited;
              sigemptyset(&awaited);
              sigaddset(&awaited, SIGTERM);
              pthread_sigmask(SIG_BLOCK, &awaited, nullptr);
              kill(getpid(), SIGTERM);
              std::this_thread::sleep_for(50ms);
              int taken = 0;
              return sigwait(&awaited, &taken);
            }),
            0);
}

TEST_F(HostProgramTest, ACancelledThreadFinishesItsCallFirst) {
  Backend backend({.threads = 1});
  const Layer layer = backend.load(experts, {.precise = true});
  std::latch held(1);
  std::latch holding(1);
  backend.queue().enqueue_in_order([&] {
    holding.count_down();
    held.wait();
  });
  holding.wait();
  bool went_on = false;
  std::thread caller([&] {
    layer.forward(work.batch());
    pthread_testcancel();
    went_on = true;
  });
  pthread_cancel(caller.native_handle());
  std::this_thread::sleep_for(50ms);
  held.count_down();
  caller.join();
  EXPECT_FALSE(went_on);
  EXPECT_LE(work.error(experts), kPreciseLimit);
}

TEST_F(HostProgramTest, ALongChainOfAwaitingTasksEndsOrFails) {
  const Backend backend({.threads = 1});
  const TaskQueue queue = backend.queue();
  constexpr int kTasks = 50'000;
  const auto chain = [&] {
    TaskFuture<int> last = queue.enqueue([] { return 0; });
    for (int task = 0; task < kTasks; ++task)
      last = queue.enqueue([before = std::move(last)]() mutable { return before.get() + 1; });
    return last.get();
  };
  try {
    EXPECT_EQ(queue.enqueue(chain).get(), kTasks);
  } catch (const Error& error) {
    EXPECT_NE(std::string_view(error.what()).find("await one another"), std::string_view::npos) << error.what();
  }
  queue.wait();
}

TEST_F(HostProgramTest, BlockingCallsDoNotStarveASubmission) {
  Backend backend({.threads = 2, .queue_capacity = 2});
  const Layer layer = backend.load(experts);
  std::vector<std::jthread> callers(8);
  for (std::jthread& caller : callers) {
    caller = std::jthread([&, own = work](const std::stop_token& stop) mutable {
      while (!stop.stop_requested()) layer.forward(own.batch());
    });
  }
  while (layer.counters().calls < 100) std::this_thread::yield();
  for (int call = 0; call < 100; ++call) layer.submit(work.batch()).wait();
  EXPECT_LE(work.error(experts), kPreciseLimit);
}

TEST_F(HostProgramTest, RunningOutOfAddressSpaceInOneDnnIsAnError) {
  for (const Format format : {Format::f32, Format::bf16}) {
    const Experts weights = random_experts(kShape, format, random);
    std::set<int> outcomes;
    for (std::size_t room = 1 << 16; room < 4'000'000'000; room += room / 2) {
      outcomes.insert(in_child([&] {
        Backend backend({.threads = 1});
        std::size_t pages = 0;
        std::ifstream("/proc/self/statm") >> pages;
        const rlimit limit{pages * sysconf(_SC_PAGESIZE) + room, RLIM_INFINITY};
        setrlimit(RLIMIT_AS, &limit);
        try {
          backend.load(weights, {.kernels = Kernels::onednn}).forward(work.batch());
        } catch (const Error& error) {
          return error.kind() == ErrorKind::out_of_memory ? 1 : 2;
        } catch (const std::bad_alloc&) {
          return 1;
        }
        return 0;
      }));
    }
    EXPECT_EQ(outcomes, (std::set{0, 1}));
  }
}

TEST_F(HostProgramTest, ATaskCanDropItsBackendWhenNoThreadCanBeStarted) {
  EXPECT_EQ(in_child([] {
              std::optional<Backend> backend(std::in_place, BackendOptions{.threads = 1});
              const TaskQueue queue = backend->queue();
              return queue
                  .enqueue([&] {
                    refuse_calls({SYS_clone, SYS_clone3}, EAGAIN);
                    backend.reset();
                    return 7;
                  })
                  .get();
            }),
            7);
}

TEST_F(HostProgramTest, ItsAffinityHoldsWhileThreadsComeAndGo) {
  EXPECT_EQ(in_child([] {
              pin_this_thread(affinity_of(0).back());
              // With so many threads, the list changes within every look at them.
              std::latch is_over(1);
              std::vector<std::jthread> threads(4000);
              for (std::jthread& thread : threads) thread = std::jthread([&] { is_over.wait(); });
              std::vector<std::jthread> churners(8);
              for (std::jthread& churner : churners) {
                churner = std::jthread([](const std::stop_token& stop) {
                  while (!stop.stop_requested()) std::thread([] { std::this_thread::sleep_for(100us); }).join();
                });
              }
              int strays = 0;
              for (int look = 0; look < 3; ++look) strays += topology::Topology().cores().size() > 1 ? 1 : 0;
              is_over.count_down();
              return strays;
            }),
            0);
}

// Beside a thread that spins, each yield would cost a whole time slice.
TEST_F(HostProgramTest, ALoadYieldsNoCpuWhileNoCallsCome) {
  EXPECT_EQ(in_child([&] {
              filter_calls({SYS_sched_yield}, SECCOMP_RET_KILL_PROCESS);
              return Backend({.threads = 2}).load(experts).expert_count();
            }),
            kShape.experts);
}

TEST_F(HostProgramTest, AKilledProcessLeavesNoWatchedFileThatBlocks) {
  const TemporaryFile folder("watched");
  std::filesystem::create_directory(folder.path());
  const Variable variable("HOSTMOE_WATCH", folder.path().c_str());
  std::array<int, 2> lifeline{};
  ASSERT_EQ(pipe(lifeline.data()), 0);
  EXPECT_EQ(in_child([&] {
              const Backend backend({.threads = 1});
              std::array<int, 2> started{};
              char byte = 0;
              if (pipe(started.data()) != 0) return 1;
              if (fork() != 0) return read(started[0], &byte, 1) == 1 ? raise(SIGKILL) : 1;
              // Its own child lives on until the test ends.
              close(lifeline[1]);
              return static_cast<int>(write(started[1], &byte, 1) + read(lifeline[0], &byte, 1));
            }),
            -SIGKILL);
  int files = 0;
  for (const auto& file : std::filesystem::directory_iterator(folder.path())) {
    EXPECT_TRUE(file.is_regular_file());
    const int opened = open(file.path().c_str(), O_RDONLY | O_NONBLOCK);
    EXPECT_GE(opened, 0) << "it would have had to wait";
    close(opened);
    ++files;
  }
  EXPECT_EQ(files, 3);
  for (const int end : lifeline) close(end);
}

TEST_F(HostProgramTest, AHugeTopologyIsRefused) {
  EXPECT_TRUE(fails_with([] { Backend({.topology = "pack:1000 core:1000 pu:1"}); }, {"1000000 CPUs", "8192"}));
}

}  // namespace
}  // namespace hostmoe::test
