// The modes of `hostmoe bench` that time something other than a layer.
#pragma once

#include <span>

#include "bench/cuda/handoff_bench.hpp"
#include "bench/layer/cold_bench.hpp"
#include "bench/layer/gap_bench.hpp"
#include "bench/layer/load_bench.hpp"
#include "bench/layer/phase_bench.hpp"
#include "bench/layer/thread_sweep.hpp"
#include "bench/runtime/queue_bench.hpp"
#include "bench/runtime/wait_bench.hpp"

namespace hostmoe::cli {

void print_handoffs(std::span<const bench::HandoffTiming> timings, int hidden_size, bool json);
void print_cold(const bench::ColdTiming& timing, bool heading, bool json);
void print_gap(const bench::GapTiming& timing, bool heading, bool json);
void print_load(const bench::LoadTiming& timing, std::size_t threads, bool json);
void print_phases(const bench::CallReport& report, bool json);
void print_recommendation(const bench::ThreadSweep& sweep, bool json);
void print_waits(std::span<const bench::WaitTiming> timings, bool json);
void print_queues(std::span<const bench::QueueTiming> timings, bool heading, bool json);

}  // namespace hostmoe::cli
