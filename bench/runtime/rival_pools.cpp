#include "bench/runtime/rival_pools.hpp"

#include <memory>
#include <thread>
#include <vector>

#include "cpu_backend/runtime/wait_point.hpp"

namespace hostmoe::bench {
namespace {

using namespace std::chrono_literals;
using runtime::kContendedAlignment;

// The threads take tiles from one counter, as most pools do.
class ForkJoinPool {
 public:
  explicit ForkJoinPool(Seating seating) : seating_(seating) {}
  virtual ~ForkJoinPool() = default;

  void run(runtime::Job& job) {
    job_ = &job;
    while (true) {
      runtime::Phase phase;
      if (!job.next_phase(phase)) return;
      tiles_ = phase.tiles();
      claimed_.store(0, std::memory_order_relaxed);
      fork_and_join();
    }
  }

 protected:
  virtual void fork_and_join() = 0;

  void run_tiles(int thread) {
    for (int tile = 0; (tile = claimed_.fetch_add(1)) < tiles_;) job_->run_tile({tile, thread});
  }

  [[nodiscard]] int size() const { return static_cast<int>(seating_.placement.seats.size()); }
  void take_seat(int thread) const { seating_.take_seat(thread); }

 private:
  Seating seating_;
  runtime::Job* job_ = nullptr;
  int tiles_ = 0;
  alignas(kContendedAlignment) std::atomic<int> claimed_{0};
};

class ThreadPool final : public ForkJoinPool {
 public:
  ThreadPool(Seating seating, std::chrono::nanoseconds spin, AfterSpin after_spin)
      : ForkJoinPool(seating), budget_(spin), after_spin_(after_spin) {
    for (int thread = 1; thread < size(); ++thread) threads_.emplace_back([this, thread] { serve(thread); });
  }

  ~ThreadPool() override {
    stopping_.store(true);
    forked_.notify_all();
  }

 private:
  template <class Condition>
  void wait(runtime::WaitPoint& point, Condition holds) {
    if (after_spin_ == AfterSpin::block) return point.wait(budget_, holds);
    if (holds() || runtime::WaitPoint::spin(budget_, runtime::Clock::now(), holds)) return;
    while (!holds()) std::this_thread::sleep_for(1ms);
  }

  void serve(int thread) {
    take_seat(thread);
    for (std::uint64_t seen = 0; true; ++seen) {
      wait(forked_, [&] { return forks_.load() != seen || stopping_.load(); });
      if (stopping_.load()) return;
      run_tiles(thread);
      if (working_.fetch_sub(1) == 1) joined_.notify_all();
    }
  }

  void fork_and_join() override {
    working_.store(size() - 1);
    forks_.fetch_add(1);
    forked_.notify_all();
    run_tiles(0);
    wait(joined_, [this] { return working_.load() == 0; });
  }

  runtime::SpinBudget budget_;
  AfterSpin after_spin_;
  std::atomic<bool> stopping_{false};
  alignas(kContendedAlignment) std::atomic<std::uint64_t> forks_{0};
  alignas(kContendedAlignment) std::atomic<int> working_{0};
  runtime::WaitPoint forked_;
  runtime::WaitPoint joined_;
  std::vector<std::jthread> threads_;
};

#ifdef _OPENMP
// Its threads wait as the OpenMP runtime sees fit, and belong to the thread that calls it.
class OpenMpPool final : public ForkJoinPool {
 public:
  explicit OpenMpPool(Seating seating) : ForkJoinPool(seating) {
#pragma omp parallel for schedule(static, 1) num_threads(size())
    for (int thread = 0; thread < size(); ++thread) take_seat(thread);
  }

 private:
  void fork_and_join() override {
#pragma omp parallel for schedule(static, 1) num_threads(size())
    for (int thread = 0; thread < size(); ++thread) run_tiles(thread);
  }
};
#endif

}  // namespace

void Seating::take_seat(int index) const {
  (void)machine.confine_this_thread(placement.seats[index].affinity);  // the backend has reported a refusal already
}

Pool thread_pool(Seating seating, std::chrono::nanoseconds spin, AfterSpin after_spin) {
  return std::bind_front(&ThreadPool::run, std::make_shared<ThreadPool>(seating, spin, after_spin));
}

Pool openmp_pool([[maybe_unused]] Seating seating) {
#ifdef _OPENMP
  return std::bind_front(&OpenMpPool::run, std::make_shared<OpenMpPool>(seating));
#else
  return nullptr;
#endif
}

}  // namespace hostmoe::bench
