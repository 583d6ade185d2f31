// A simulated machine, on which real threads take turns in the order of their simulated clocks. It follows which cores
// hold each cache line, and charges a thread for each line that must come from another core.
//
// - Caches never overflow, so it counts only the lines that threads share.
// - A load waits for its line. Only prefetches, and the lines of one copy or one kernel's input, overlap: 16 at a
//   time, where a Zen 4 core can wait for 24.
// - A store or a prefetch does not wait. The next locked instruction waits for all stores.
// - Writers of a line queue for it. So do the L3 caches that read it, for a shorter time.
// - Instructions take no time, but for what compute_for is told.
#pragma once

#include <chrono>
#include <cstddef>
#include <span>

namespace hostmoe::bench::lines {

using std::chrono::nanoseconds;

// These are round figures for two sockets of EPYC.
inline constexpr nanoseconds kWithinCache{25};
inline constexpr nanoseconds kWithinNode{100};
inline constexpr nanoseconds kAcrossNodes{200};
inline constexpr nanoseconds kBetweenReaders{10};

struct Location {
  int node;
  int cache;
};

// The waits for lines that have led up to a thread's present. A thread that ends a spin takes over the path of the
// thread that it was waiting for.
struct Path {
  int misses = 0;
  nanoseconds waited{};
};

// Each worker calls this when it starts, with its index.
void name_this_thread(int core);

// The calling thread becomes core 0, whose worker must be asleep. All others must be spinning; they join at their next
// pause. Outside a simulation, threads run as usual.
void start_simulating(std::span<const Location> cores);
void stop_simulating();
bool is_simulated();

enum class Access { load, prefetch, store, locked };
void touch(Access access, const void* address, std::size_t bytes);
void compute_for(nanoseconds length);
void pause();
nanoseconds read_clock();

// Returns the calling thread's path, and begins a new one.
Path take_path();

}  // namespace hostmoe::bench::lines
