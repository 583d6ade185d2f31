// The modes of `hostmoe bench` that time something other than a layer.
#pragma once

#include <span>

#include "bench/handoff_bench.hpp"
#include "bench/load_bench.hpp"
#include "bench/phase_bench.hpp"
#include "bench/queue_bench.hpp"
#include "bench/wait_bench.hpp"

namespace hostmoe::cli {

void print_handoffs(std::span<const bench::HandoffTiming> timings, int hidden_size, bool json);
void print_load(const bench::LoadTiming& timing, std::size_t threads, bool json);
void print_phases(const bench::PhaseTimings& timings, bool json);
void print_waits(std::span<const bench::WaitTiming> timings, bool json);
void print_queues(std::span<const bench::QueueTiming> timings, bool heading, bool json);

}  // namespace hostmoe::cli
