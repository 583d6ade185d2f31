#include "bench/runtime/queue_bench.hpp"

#include <atomic>
#include <condition_variable>
#include <deque>
#include <future>
#include <latch>
#include <mutex>
#include <thread>

#include "bench/runtime/futex_counter.hpp"
#include "bench/statistics.hpp"

namespace hostmoe::bench {
namespace {

class PlainPool {
 public:
  explicit PlainPool(int threads) {
    for (int thread = 0; thread < threads; ++thread) threads_.emplace_back([this] { serve(); });
  }
  PlainPool(const PlainPool&) = delete;
  PlainPool& operator=(const PlainPool&) = delete;

  ~PlainPool() {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
    wake_.notify_all();
  }

  template <class Function>
  std::future<void> enqueue(Function function) {
    std::packaged_task<void()> task(function);
    std::future<void> future = task.get_future();
    {
      const std::lock_guard lock(mutex_);
      tasks_.push_back(std::move(task));
    }
    wake_.notify_one();
    return future;
  }

 private:
  void serve() {
    while (true) {
      std::unique_lock lock(mutex_);
      wake_.wait(lock, [this] { return stopping_ || !tasks_.empty(); });
      if (tasks_.empty()) return;
      std::packaged_task<void()> task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      task();
    }
  }

  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<std::packaged_task<void()>> tasks_;
  bool stopping_ = false;
  std::vector<std::jthread> threads_;
};

// Each submitter enqueues a batch, collects its futures, and starts over. Returns tasks a second.
template <class Queue>
double flood(Queue& queue, int submitters, double seconds, const StartCounting& start, const Finish& finish) {
  constexpr int kBatch = 1000;
  std::atomic<std::int64_t> tasks{0};
  std::latch started(submitters), go(1), finished(submitters), dismissed(1);
  Clock::time_point begin;
  const auto submit = [&] {
    std::vector<decltype(queue.enqueue([] {}))> futures(kBatch);
    started.count_down();
    go.wait();
    do {
      for (auto& future : futures) future = queue.enqueue([] {});
      for (auto& future : futures) future.get();
      tasks += kBatch;
    } while (seconds_since(begin) < seconds);
    finished.count_down();
    dismissed.wait();
  };
  std::vector<std::jthread> threads;
  for (int thread = 0; thread < submitters; ++thread) threads.emplace_back(submit);
  started.wait();
  if (start) start();
  begin = Clock::now();
  go.count_down();
  finished.wait();
  const double rate = static_cast<double>(tasks) / seconds_since(begin);
  if (finish) finish(static_cast<double>(tasks));
  dismissed.count_down();
  return rate;
}

double flood_new_pool(BackendOptions options, const QueueTiming& row, double seconds, const StartCounting& start = {},
                      const Finish& finish = {}) {
  if (!row.shards) {
    PlainPool pool(row.threads);
    for (int thread = 0; thread < row.threads; ++thread) pool.enqueue([] {}).get();
    return flood(pool, row.submitters, seconds, start, finish);
  }
  options.queue_shards = *row.shards;
  options.log = [](std::string_view) {};
  const Backend backend(options);
  const TaskQueue queue = backend.queue();
  return flood(queue, row.submitters, seconds, start, finish);
}

}  // namespace

std::vector<QueueTiming> time_queues(const BackendOptions& options, std::span<const int> shard_counts, int submitters,
                                     double seconds) {
  constexpr int kTurns = 5;
  const int threads = static_cast<int>(Backend(options).info().workers.size());
  std::vector<QueueTiming> rows = {{std::nullopt, submitters, threads}};
  for (const int shards : shard_counts) rows.push_back({shards, submitters, threads});

  std::vector<std::vector<double>> rates(rows.size());
  for (int turn = 0; turn < kTurns; ++turn) {
    for (std::size_t row = 0; row < rows.size(); ++row) {
      rates[row].push_back(flood_new_pool(options, rows[row], seconds / kTurns));
    }
  }
  for (std::size_t row = 0; row < rows.size(); ++row) {
    rows[row].tasks_per_second = median(rates[row]);
    rows[row].futex_calls_per_task = count_futex_calls([&](const StartCounting& start, const Finish& finish) {
      flood_new_pool(options, rows[row], seconds / kTurns, start, finish);
    });
  }
  return rows;
}

}  // namespace hostmoe::bench
