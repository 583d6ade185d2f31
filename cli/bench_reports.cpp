#include "cli/bench_reports.hpp"

#include <fmt/format.h>

#include "cli/commands.hpp"
#include "cli/json.hpp"

namespace hostmoe::cli {
namespace {

Json to_json(const bench::WaitTiming& timing) {
  Json dispatch = Json::array();
  for (std::size_t gap = 0; gap < bench::kGapSeconds.size(); ++gap) {
    const bench::DispatchTiming& after = timing.after_gap[gap];
    dispatch.push_back({{"gap_ms", bench::kGapSeconds[gap] * 1e3},
                        {"p50_us", after.start_median_seconds * 1e6},
                        {"p99_us", after.start_p99_seconds * 1e6},
                        {"round_trip_us", after.return_median_seconds * 1e6},
                        {"calls", after.calls}});
  }
  return {{"policy", timing.policy},
          {"threads", timing.threads},
          {"dispatch", dispatch},
          {"layer_us", timing.layer_seconds * 1e6},
          {"idle_cpu_percent", timing.idle_cores * 100},
          {"cpu_percent_at_10_calls_per_s", timing.sparse_cores * 100}};
}

}  // namespace

void print_handoffs(std::span<const bench::HandoffTiming> timings, int hidden_size, bool json) {
  if (!json) {
    fmt::print("{}, {} threads, one token of hidden size {}; microseconds a layer\n\n", timings[0].gpu,
               timings[0].threads, hidden_size);
    fmt::print("{:<18} {:<6} {:>10} {:>9} {:>11}\n", "hand-off", "mode", "on stream", "compute", "round trip");
  }
  for (const bench::HandoffTiming& timing : timings) {
    const char* mode = timing.graph ? "graph" : "eager";
    const double layer = timing.layer_seconds * 1e6;
    const double compute = timing.compute_seconds * 1e6;
    const Json line = {{"handoff", settings::name_of(timing.handoff)},
                       {"mode", mode},
                       {"layer_us", layer},
                       {"compute_us", compute},
                       {"round_trip_us", layer - compute},
                       {"gpu", timing.gpu},
                       {"threads", timing.threads}};
    if (json) {
      fmt::print("{}\n", line.dump());
    } else {
      fmt::print("{:<18} {:<6} {:>10.1f} {:>9.1f} {:>11.1f}\n", settings::name_of(timing.handoff), mode, layer, compute,
                 layer - compute);
    }
  }
}

void print_gap(const bench::GapTiming& timing, bool heading, bool json) {
  const bench::GapScenario& scenario = timing.scenario;
  const char* caller = scenario.caller == bench::Caller::stream ? "stream" : "thread";
  if (json) {
    const auto calls = [](const bench::GapTiming::Calls& of) {
      return Json{{"p50_us", of.median_seconds * 1e6},
                  {"start_p50_us", of.start_median_seconds * 1e6},
                  {"start_p99_us", of.start_p99_seconds * 1e6}};
    };
    const Json line = {{"caller", caller},
                       {"gap_us", scenario.gap_seconds * 1e6},
                       {"tokens", scenario.tokens},
                       {"threads", timing.threads},
                       {"rounds", timing.rounds},
                       {"plain", calls(timing.plain)},
                       {"guessed", calls(timing.guessed)},
                       {"repeated", calls(timing.repeated)},
                       {"share_read_ahead", timing.share_read_ahead},
                       {"mb_read_ahead", timing.bytes_read_ahead / 1e6}};
    return fmt::print("{}\n", line.dump());
  }
  if (heading) {
    fmt::print("{} threads, {:.0f}% of the guesses right; median microseconds a call\n\n", timing.threads,
               100 * scenario.quality);
    fmt::print("{:<6} {:>6} {:>6} {:>8} {:>8} {:>8} {:>6} {:>9} {:>17} {:>19}\n", "caller", "gap", "tokens", "plain",
               "guessed", "repeated", "gain", "of saving", "read ahead", "start, p50 and p99");
  }
  fmt::print(
      "{:<6} {:>6.0f} {:>6} {:>8.1f} {:>8.1f} {:>8.1f} {:>6.3f} {:>8.0f}% {:>6.1f} MB in {:>3.0f}% {:>+10.1f} "
      "{:>+8.1f}\n",
      caller, scenario.gap_seconds * 1e6, scenario.tokens, timing.plain.median_seconds * 1e6,
      timing.guessed.median_seconds * 1e6, timing.repeated.median_seconds * 1e6, timing.gain(),
      100 * timing.share_of_saving(), timing.bytes_read_ahead / 1e6, 100 * timing.share_read_ahead,
      (timing.guessed.start_median_seconds - timing.plain.start_median_seconds) * 1e6,
      (timing.guessed.start_p99_seconds - timing.plain.start_p99_seconds) * 1e6);
}

void print_phases(const bench::CallReport& report, bool json) {
  if (json) {
    Json line = {{"tokens", report.tokens}, {"least_share", report.least_share}, {"most_share", report.most_share}};
    for (const bench::PhaseReport& phase : report.phases) {
      Json entry = {{"name", phase.name()}, {"tiles", phase.tiles}, {"workers", phase.workers}};
      if (phase.timing) {
        entry["median_us"] = phase.timing->median_seconds * 1e6;
        entry["serial_us"] = phase.timing->serial_seconds * 1e6;
        entry["busy_share"] = phase.timing->busy_share;
      }
      line["phases"].push_back(entry);
    }
    fmt::print("{}\n", line.dump());
    return;
  }
  fmt::print("{} tokens: a worker is dealt {:.0f}% to {:.0f}% of the mean\n{:<8} {:>7} {:>8}", report.tokens,
             100 * report.least_share, 100 * report.most_share, "phase", "tiles", "workers");
  if (report.phases.front().timing) fmt::print(" {:>11} {:>10} {:>5}", "p50 us", "serial us", "busy");
  for (const bench::PhaseReport& phase : report.phases) {
    fmt::print("\n{:<8} {:>7} {:>8}", phase.name(), phase.tiles, phase.workers);
    if (const auto& timing = phase.timing) {
      fmt::print(" {:>11.1f} {:>10.1f} {:>4.0f}%", timing->median_seconds * 1e6, timing->serial_seconds * 1e6,
                 100 * timing->busy_share);
    }
  }
  fmt::print("\n\n");
}

void print_recommendation(const bench::ThreadSweep& sweep, bool json) {
  if (json) {
    const Json line = {{"decode_threads", or_null(sweep.for_decode())},
                       {"prompt_threads", or_null(sweep.for_prompts())}};
    fmt::print("{}\n", line.dump());
    return;
  }
  if (const auto threads = sweep.for_decode()) fmt::print("Recommended for decode: --threads {}\n", *threads);
  if (const auto threads = sweep.for_prompts()) fmt::print("Recommended for prompts: --threads {}\n", *threads);
}

void print_waits(std::span<const bench::WaitTiming> timings, bool json) {
  if (json) {
    for (const bench::WaitTiming& timing : timings) fmt::print("{}\n", to_json(timing).dump());
    return;
  }
  fmt::print(
      "{} threads. Microseconds from a call until all have begun, p50/p99, after each gap; microseconds for a "
      "one-token\n"
      "layer; percent of a core for each worker, when idle and beyond the work at 10 calls a second.\n\n{:<18}",
      timings[0].threads, "policy");
  for (const double gap : bench::kGapSeconds) fmt::print(" {:>11g} ms", gap * 1e3);
  fmt::print(" {:>8} {:>6} {:>6}\n", "layer", "idle", "10/s");
  for (const bench::WaitTiming& timing : timings) {
    fmt::print("{:<18}", timing.policy);
    for (const bench::DispatchTiming& after : timing.after_gap) {
      fmt::print(" {:>14}",
                 fmt::format("{:.1f}/{:.1f}", after.start_median_seconds * 1e6, after.start_p99_seconds * 1e6));
    }
    fmt::print(" {:>8.1f} {:>6.2f} {:>6.2f}\n", timing.layer_seconds * 1e6, timing.idle_cores * 100,
               timing.sparse_cores * 100);
  }
}

void print_queues(std::span<const bench::QueueTiming> timings, bool heading, bool json) {
  if (heading && !json) {
    fmt::print("{} threads, empty tasks\n\n{:>10} {:<16} {:>14} {:>27}\n", timings[0].threads, "submitters", "shards",
               "tasks a second", "futex calls per 1000 tasks");
  }
  for (const bench::QueueTiming& timing : timings) {
    const std::optional<double>& futex_calls = timing.futex_calls_per_task;
    if (json) {
      const Json line = {{"pool", timing.shards ? "hostmoe" : "plain"},
                         {"shards", or_null(timing.shards)},
                         {"submitters", timing.submitters},
                         {"threads", timing.threads},
                         {"tasks_per_s", timing.tasks_per_second},
                         {"futex_calls_per_task", or_null(futex_calls)}};
      fmt::print("{}\n", line.dump());
      continue;
    }
    std::string shards = "plain pool";
    if (timing.shards) shards = *timing.shards == 0 ? "0 (one a worker)" : std::to_string(*timing.shards);
    fmt::print("{:>10} {:<16} {:>14.0f} {:>27}\n", timing.submitters, shards, timing.tasks_per_second,
               futex_calls ? fmt::format("{:.1f}", *futex_calls * 1000) : "cannot be counted");
  }
}

void print_cold(const bench::ColdTiming& timing, bool heading, bool json) {
  if (json) {
    const Json line = {{"tokens", timing.tokens},
                       {"median_us", timing.seconds * 1e6},
                       {"pread_us", timing.pread_seconds * 1e6},
                       {"needed_bytes", timing.needed_bytes},
                       {"read_bytes", timing.read_bytes},
                       {"calls", timing.calls}};
    fmt::print("{}\n", line.dump());
    return;
  }
  if (heading)
    fmt::print("{:>7} {:>11} {:>11} {:>10} {:>10} {:>7}\n", "tokens", "p50 us", "pread us", "needed MB", "read MB",
               "calls");
  fmt::print("{:>7} {:>11.0f} {:>11.0f} {:>10.1f} {:>10.1f} {:>7}\n", timing.tokens, timing.seconds * 1e6,
             timing.pread_seconds * 1e6, timing.needed_bytes / 1e6, timing.read_bytes / 1e6, timing.calls);
}

void print_load(const bench::LoadTiming& timing, std::size_t threads, bool json) {
  const auto gigabytes = [](std::size_t bytes) { return static_cast<double>(bytes) / 1e9; };
  const double rate = gigabytes(timing.source_bytes) / timing.seconds;
  if (json) {
    const Json line = {{"layers", timing.layers},
                       {"seconds", timing.seconds},
                       {"source_gb_per_s", rate},
                       {"weight_bytes", timing.weight_bytes},
                       {"peak_resident_bytes", timing.peak_resident_bytes},
                       {"threads", threads}};
    fmt::print("{}\n", line.dump());
  } else {
    fmt::print(
        "{} layers in {:.2f} s, {:.2f} GB/s on {} threads; {:.3f} GB of weights, {:.3f} GB resident at the peak\n",
        timing.layers, timing.seconds, rate, threads, gigabytes(timing.weight_bytes),
        gigabytes(timing.peak_resident_bytes));
  }
}

}  // namespace hostmoe::cli
