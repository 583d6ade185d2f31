#include "integrations/llama/workers.hpp"

#include <fmt/format.h>
#include <sched.h>

#include <atomic>
#include <cstdio>
#include <utility>

#include "cpu_backend/plugin_support.hpp"
#include "integrations/llama/barrier.hpp"
#include "integrations/llama/loader.hpp"
#include "integrations/team_call.hpp"
#include "settings/environment.hpp"

namespace hostmoe::llama {
namespace {

struct Running {
  std::mutex mutex;
  std::weak_ptr<Workers> workers;
  std::shared_ptr<Workers> started_early;  // It keeps them until the first weights do.
};

Running& running() {
  static auto* state = new Running;  // A program's threads may go on after this library's destructors have run.
  return *state;
}

std::atomic<bool> has_said;
std::atomic<int> graphs_until_announcing;  // It is 0 if there is no news.

// ggml's graphs leave the thread's affinity narrower with `-C`, and wider with `--numa`. While this lives, the thread
// has the affinity under which the workers first started, so that those of a later model get the same cores.
class FirstAffinity {
 public:
  FirstAffinity() {
    if (sched_getaffinity(0, sizeof present_, &present_) != 0) return;
    static const cpu_set_t first = present_;
    is_changed_ = !CPU_EQUAL(&first, &present_) && sched_setaffinity(0, sizeof first, &first) == 0;
  }
  FirstAffinity(const FirstAffinity&) = delete;
  FirstAffinity& operator=(const FirstAffinity&) = delete;
  ~FirstAffinity() {
    if (is_changed_) sched_setaffinity(0, sizeof present_, &present_);
  }

 private:
  cpu_set_t present_{};
  bool is_changed_ = false;
};

std::shared_ptr<Workers> find_or_start() {
  std::shared_ptr<Workers> workers = running().workers.lock();
  if (workers && !workers->are_inherited()) return workers;
  const FirstAffinity as_at_first;
  running().workers = running().started_early = workers = std::make_shared<Workers>();
  return workers;
}

}  // namespace

void say(const std::string& message) {
  has_said = true;
  std::fprintf(stderr, "hostmoe: %s\n", message.c_str());
}

bool has_said_anything() { return has_said; }

Workers::Workers()
    : layout(settings::read_as<Layout>("HOSTMOE_LAYOUT").value_or(Layout::automatic)),
      quantize_bits(settings::read_as<int>("HOSTMOE_QUANTIZE").value_or(0)),
      were_placed(integrations::has_user_placed_workers()),
      may_look_ahead_(detail::may_look_ahead(backend)),
      fast_worker_count_(detail::fast_workers(backend)),
      is_verbose_(settings::read_as<bool>("HOSTMOE_VERBOSE").value_or(false)) {
  sched_getaffinity(0, sizeof affinity_, &affinity_);
  if (!beat_ggml()) say("off, since ggml is faster than hostmoe's portable kernels. On x86, hostmoe needs SSE4.1.");
}

Workers::~Workers() {
  announce();
  if (are_inherited() || !is_verbose_) return;
  if (const Counters counters = backend.counters(); counters.look_ahead_calls > 0) {
    say(fmt::format("read {} MB ahead for {} of {} calls, and guessed {}% of those experts right",
                    counters.look_ahead_bytes / 1000000, counters.look_ahead_calls, counters.calls,
                    100 * counters.look_ahead_hits / counters.look_ahead_guesses));
  }
}

// ggml applies `-C` and `--prio` to this thread when its team runs, so the team gets the first graph. By default
// llama.cpp has a thread for each core that is no efficiency core.
bool Workers::can_replace_team(int threads) {
  const bool is_whole_machine = threads == fast_worker_count_ || std::cmp_greater_equal(threads, worker_count_);
  cpu_set_t present;
  return has_met_team_.exchange(true) && is_whole_machine && !has_user_chosen_waiting() &&
         detail::is_looking_ahead(backend) && sched_getscheduler(0) == SCHED_OTHER &&
         sched_getaffinity(0, sizeof present, &present) == 0 && CPU_EQUAL(&present, &affinity_);
}

void Workers::stop_reading_ahead() {
  std::unique_lock lock(running().mutex);
  const std::shared_ptr<Workers> workers = running().workers.lock();
  lock.unlock();
  if (workers && !workers->are_inherited()) detail::stop_reading_ahead(workers->backend);
}

std::shared_ptr<Workers> Workers::shared() {
  const std::lock_guard lock(running().mutex);
  std::shared_ptr<Workers> workers = find_or_start();
  running().started_early.reset();
  return workers;
}

std::shared_ptr<Workers> Workers::start_early() {
  const std::lock_guard lock(running().mutex);
  return find_or_start();
}

void Workers::note_new_weights() {
  constexpr int kGraphsWithoutNews = 4;  // After so many, the next token has begun, and no more weights will come.
  const std::lock_guard lock(mutex_);
  news_ = layouts.summary();
  graphs_until_announcing = news_.has_figures && !are_all_taken() ? kGraphsWithoutNews : 1;
}

void Workers::end_graph() {
  int left = graphs_until_announcing.load();
  if (left > 0 && graphs_until_announcing.compare_exchange_strong(left, left - 1) && left == 1) announce_now();
}

// At the program's exit, another thread or a parent may hold the lock for ever. The line then waits for the destructor.
void Workers::announce_now() {
  std::unique_lock lock(running().mutex, std::try_to_lock);
  if (!lock) return;
  const std::shared_ptr<Workers> workers = running().workers.lock();
  lock.unlock();
  if (workers) workers->announce();
}

void Workers::announce() {
  if (are_inherited()) return;
  std::unique_lock lock(mutex_);
  const std::string how = std::exchange(news_, {}).text;
  lock.unlock();
  if (how.empty()) return;
  const std::string who = were_placed ? fmt::format("{} workers", worker_count_) : "llama.cpp's threads";
  say_once(fmt::format("{}, on {}, compute the experts {}", who, isa_, how));
}

void Workers::say_once(const std::string& message) {
  const std::lock_guard lock(mutex_);
  if (said_.insert(message).second) say(message);
}

}  // namespace hostmoe::llama
