#include "bench/lines/machine.hpp"

#include <semaphore.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <deque>
#include <optional>
#include <set>
#include <thread>
#include <unordered_map>
#include <utility>
#include <vector>

#include "base/rounding.hpp"

namespace hostmoe::bench::lines {
namespace {

struct Copy {
  int core;
  nanoseconds arrives;
  nanoseconds readable = arrives;  // A core that writes to a line it had before can go on reading it meanwhile.
};

struct Line {
  std::vector<Copy> copies;
  nanoseconds free_at{};  // This is when the line can next be sent to another L3 cache.
};

struct Core {
  Core() { sem_init(&turn, 0, 0); }

  sem_t turn{};
  Location location{};
  nanoseconds now{};
  nanoseconds stores_done{};
  Path path;
  std::deque<nanoseconds> prefetches;  // This has the arrivals of those that are under way.

  std::vector<const Line*> polled;  // These were loaded since the last pause.
  bool saw_no_change = false;       // Since the last pause, all loads have hit and nothing was stored.
  bool may_park = true;
  bool is_parked = false;
};

// Only the thread whose turn it is touches this.
struct Machine {
  std::deque<Core> cores;
  std::unordered_map<std::uintptr_t, Line> lines;
  std::set<std::pair<nanoseconds, int>> waiting;
} machine;

std::atomic<bool> is_open{false};
std::atomic<int> joined{0};
thread_local int this_core = -1;
thread_local bool has_joined = false;

// The linker may give the machine a traced copy of a library function, so it must ignore its own accesses.
thread_local bool is_inside = false;
struct Inside {
  Inside() { is_inside = true; }
  ~Inside() { is_inside = false; }
};

Core& self() { return machine.cores[this_core]; }

void await_turn() {
  while (sem_wait(&self().turn) != 0) {
  }
  has_joined = is_open.load();
}

void let_earlier_threads_run() {
  if (machine.waiting.empty() || std::pair(self().now, this_core) < *machine.waiting.begin()) return;
  const int next = machine.waiting.begin()->second;
  machine.waiting.erase(machine.waiting.begin());
  machine.waiting.emplace(self().now, this_core);
  sem_post(&machine.cores[next].turn);
  await_turn();
}

nanoseconds distance_to(const Copy& copy) {
  const Location here = self().location;
  const Location there = machine.cores[copy.core].location;
  return here.node != there.node ? kAcrossNodes : here.cache != there.cache ? kWithinNode : kWithinCache;
}

// Both return when the access is complete.
nanoseconds load(Line& line) {
  const nanoseconds now = self().now;
  if (const auto own = std::ranges::find(line.copies, this_core, &Copy::core); own != line.copies.end()) {
    return own->readable;
  }
  nanoseconds arrives = now;
  if (!line.copies.empty()) {
    const auto arrival = [&](const Copy& copy) { return std::max(now, copy.arrives) + distance_to(copy); };
    const auto neighbour = std::ranges::find(line.copies, kWithinCache, distance_to);
    if (neighbour != line.copies.end()) {
      arrives = arrival(*neighbour);
    } else {
      arrives = std::max(arrival(std::ranges::min(line.copies, {}, arrival)), line.free_at);
      line.free_at = arrives + kBetweenReaders;
    }
  }
  line.copies.push_back({this_core, arrives});
  return arrives;
}

nanoseconds store(Line& line) {
  const Core& writer = self();
  nanoseconds farthest{};
  nanoseconds start = writer.now;
  std::optional<nanoseconds> readable;
  for (const Copy& copy : line.copies) {
    if (copy.core != this_core) farthest = std::max(farthest, distance_to(copy));
    if (copy.core == this_core) readable = copy.readable;
    start = std::max(start, copy.arrives);
  }
  const nanoseconds done = start + farthest;
  for (const Copy& copy : line.copies) {
    Core& other = machine.cores[copy.core];
    if (copy.core == this_core || std::ranges::count(other.polled, &line) == 0) continue;
    other.saw_no_change = false;
    if (!std::exchange(other.is_parked, false)) continue;
    machine.waiting.erase({other.now, copy.core});
    machine.waiting.emplace(other.now = done, copy.core);
    other.path = {writer.path.misses + 1, writer.path.waited + (done - writer.now)};
  }
  line.copies.assign(1, {this_core, done, readable.value_or(done)});
  return done;
}

void wait_until(nanoseconds time) {
  Core& core = self();
  if (time <= core.now) return;
  core.path = {core.path.misses + 1, core.path.waited + (time - core.now)};
  core.now = time;
  core.saw_no_change = false;
}

}  // namespace

void name_this_thread(int core) { this_core = core; }
bool is_simulated() { return has_joined && !is_inside; }

void start_simulating(std::span<const Location> cores) {
  machine = {};
  for (const Location location : cores) machine.cores.emplace_back().location = location;
  for (int core = 1; core < std::ssize(cores); ++core) machine.waiting.emplace(nanoseconds(), core);
  joined.store(1);
  is_open.store(true);
  while (joined.load() < std::ssize(cores)) std::this_thread::yield();
  this_core = 0;
  has_joined = true;
}

// A thread resumes inside the machine's code, and may touch it once more, so all must be spinning by now.
void stop_simulating() {
  has_joined = false;
  is_open.store(false);
  for (Core& core : machine.cores) sem_post(&core.turn);
}

void touch(Access access, const void* address, std::size_t bytes) {
  if (!is_simulated() || bytes == 0) return;
  const Inside inside;
  constexpr int kOverlappingLines = 16;
  const auto start = reinterpret_cast<std::uintptr_t>(address);
  const std::uintptr_t end = (start + bytes - 1) / kCacheLineBytes + 1;
  Core& core = self();
  if (access == Access::locked) wait_until(core.stores_done);
  if (access == Access::prefetch) {
    std::erase_if(core.prefetches, [&](nanoseconds arrives) { return arrives <= core.now; });
    if (core.prefetches.size() >= kOverlappingLines) wait_until(std::ranges::min(core.prefetches));
  }
  for (std::uintptr_t index = start / kCacheLineBytes; index < end;) {
    let_earlier_threads_run();
    if (!has_joined) return;
    nanoseconds done{};
    for (int i = 0; i < kOverlappingLines && index < end; ++i, ++index) {
      Line& line = machine.lines[index];
      const bool reads = access == Access::load || access == Access::prefetch;
      done = std::max(done, reads ? load(line) : store(line));
      if (reads && std::ranges::count(core.polled, &line) == 0) core.polled.push_back(&line);
    }
    // A long copy fills the store buffer.
    if (access == Access::store && index == end) {
      core.stores_done = std::max(core.stores_done, done);
    } else if (access == Access::prefetch) {
      core.prefetches.push_back(done);
    } else {
      wait_until(done);
    }
  }
}

void compute_for(nanoseconds length) {
  if (!is_simulated()) return;
  const Inside inside;
  self().now += length;
  let_earlier_threads_run();
}

// A thread that has polled without news is parked until one of those lines is written, or until it is time for it to
// read the clock again.
void pause() {
  if (!has_joined && (!is_open.load() || this_core < 1)) return std::this_thread::yield();
  const Inside inside;
  if (!has_joined) {
    joined.fetch_add(1);
    return await_turn();
  }
  constexpr nanoseconds kLongestParking = std::chrono::microseconds(5);
  Core& core = self();
  if (core.saw_no_change && core.may_park) {
    core.is_parked = true;
    core.now += kLongestParking;
    let_earlier_threads_run();
    if (!has_joined) return;
    if (std::exchange(core.is_parked, false)) core.may_park = false;
  }
  core.polled.clear();
  core.saw_no_change = true;
}

nanoseconds read_clock() {
  self().may_park = true;
  return self().now;
}

Path take_path() { return std::exchange(self().path, {}); }

}  // namespace hostmoe::bench::lines
