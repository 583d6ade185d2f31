
#include <cmath>
#include <cstdio>
#include <thread>

#include "base/errors.hpp"
#include "bench/layer/held_formats.hpp"
#include "bench/layer/layer_bench.hpp"
#include "bench/layer/presets.hpp"
#include "bench/runtime/threads.hpp"
#include "cli/bench_reports.hpp"
#include "cli/commands.hpp"
#include "cli/json.hpp"
#include "settings/table.hpp"

namespace hostmoe::cli {
namespace {

struct BenchArguments {
  std::string model{bench::kPresets[0].name};
  std::vector<int> shape;
  std::string checkpoint;
  std::optional<int> layer;
  std::optional<int> top_k;
  double skipped_share = 0;
  std::vector<int> thread_counts = {0};
  std::optional<Activation> activation;
  std::optional<Format> format;
  std::optional<Format> down_format;
  std::vector<int> tokens = {1, 32, 512};
  double seconds = 2;
  bool phases = false;
  bool plan = false;
  bool load = false;
  bool cold = false;
  bool cuda = false;
  bool waits = false;
  bool queue = false;
  std::optional<double> idle;
  std::vector<int> gaps;  // in microseconds
  double guess_quality = 0.8;
  std::vector<int> shards = {1, 0, 8};
  std::vector<int> submitters = {1, 2, 8};
  bool json = false;
  BackendOptions backend;
  LayerOptions options;
};

struct Subject {
  std::string name;
  Experts experts;
  int top_k;
  int skipped_slots = 0;
  std::string formats{};  // as they are held
};

// Drawing the weights takes time and memory, so this comes first.
void check_counts(int top_k, int experts) {
  if (experts > kMaxExperts) throw invalid_argument("a layer has at most {} experts, not {}", kMaxExperts, experts);
  check_range("top-k", top_k, 1, std::min(experts, kMaxTopK));
}

Subject checkpoint_subject(const BenchArguments& arguments) {
  const Checkpoint checkpoint = Checkpoint::open(arguments.checkpoint);
  const std::vector<int> layers = checkpoint.layers();
  const int layer = arguments.layer.value_or(layers.empty() ? 0 : layers.front());
  Experts experts = checkpoint.experts(layer, arguments.activation);
  if (arguments.format || arguments.down_format) {
    fmt::print(stderr, "hostmoe: warning: a checkpoint runs in its own formats, not those asked for\n");
  }
  const std::optional<int> top_k = arguments.top_k ? arguments.top_k : checkpoint.top_k();
  if (!top_k) throw invalid_argument("{}: {}", arguments.checkpoint, kTopKAdvice);
  check_counts(*top_k, experts.count);
  return {fmt::format("{}, layer {}", arguments.checkpoint, layer), std::move(experts), *top_k};
}

bench::Preset chosen_preset(const BenchArguments& arguments) {
  bench::Preset preset = *std::ranges::find(bench::kPresets, arguments.model, &bench::Preset::name);
  if (const auto& sizes = arguments.shape; !sizes.empty())
    preset = {"random weights", {sizes[0], sizes[1], sizes[2], sizes[3]}, {}};
  preset.format = arguments.format.value_or(preset.format);
  preset.down_format = arguments.down_format.value_or(arguments.format.value_or(preset.down_format));
  return preset;
}

Subject synthetic_subject(const BenchArguments& arguments) {
  const bench::Preset preset = chosen_preset(arguments);
  const fixtures::Formats formats{preset.format, preset.format, preset.down_format};
  const int top_k = arguments.top_k.value_or(preset.shape.top_k);
  check_counts(top_k, preset.shape.experts);
  if (arguments.plan)
    return {std::string(preset.name), fixtures::experts_without_weights(preset.shape, formats), top_k};
  bench::check_fits_memory(preset.shape, formats);
  fixtures::Random random(1);
  return {std::string(preset.name), fixtures::random_experts(preset.shape, formats, random), top_k};
}

Subject chosen_subject(const BenchArguments& arguments) {
  Subject subject = arguments.checkpoint.empty() ? synthetic_subject(arguments) : checkpoint_subject(arguments);
  subject.skipped_slots =
      std::min(static_cast<int>(std::lround(arguments.skipped_share * subject.top_k)), subject.top_k - 1);
  subject.formats = bench::formats_of(subject.experts, arguments.options);
  return subject;
}

void print_heading(const Subject& subject, const BackendInfo& info, const bench::LayerBench& layer) {
  const Experts& experts = subject.experts;
  fmt::print("{}: hidden {}, intermediate {}, {} experts, top-{}{}, {}\n", subject.name, experts.hidden_size,
             experts.intermediate_size, experts.count, subject.top_k,
             subject.skipped_slots > 0 ? fmt::format(" with {} skipped", subject.skipped_slots) : "",
             subject.formats == bench::formats_of(experts)
                 ? subject.formats
                 : fmt::format("{} from {}", subject.formats, bench::formats_of(experts)));
  fmt::print("{} threads, {}, {}, {:.1f} MB of weights{}\n\n", info.workers.size(), info.isa,
             settings::name_of(layer.layout()), static_cast<double>(layer.layer_bytes()) / 1e6,
             layer.copies() > 1 ? fmt::format(" in {} copies, to exceed the cache", layer.copies()) : "");
  fmt::print("{:>7} {:>11} {:>11} {:>7} {:>8} {:>23} {:>8} {:>7}\n", "tokens", "p50 us", "p99 us", "GB/s", "GFLOP/s",
             "of the limit", "error", "calls");
}

void print_row(const bench::LayerTiming& timing) {
  const std::string share = fmt::format("{:.0f}% of {}{}", 100 * timing.limit_share(),
                                        timing.is_bound_by_arithmetic()
                                            ? fmt::format("{:.0f} GFLOP/s", timing.peak_operations_per_second / 1e9)
                                            : fmt::format("{:.1f} GB/s", timing.read_bytes_per_second / 1e9),
                                        timing.is_steady() ? "" : " (?)");
  fmt::print("{:>7} {:>11.1f} {:>11.1f} {:>7.1f} {:>8.1f} {:>23} {:>8.1e} {:>7}\n", timing.tokens,
             timing.median_seconds * 1e6, timing.p99_seconds * 1e6, timing.weight_bytes_per_second / 1e9,
             timing.operations_per_second / 1e9, share, timing.error, timing.calls);
}

void print_row_json(const Subject& subject, const BackendInfo& info, Layout layout, const bench::LayerTiming& timing) {
  const Experts& experts = subject.experts;
  const Json line = {
      {"tokens", timing.tokens},
      {"median_us", timing.median_seconds * 1e6},
      {"p99_us", timing.p99_seconds * 1e6},
      {"weight_gb_per_s", timing.weight_bytes_per_second / 1e9},
      {"gflop_per_s", timing.operations_per_second / 1e9},
      {"read_gb_per_s", timing.read_bytes_per_second / 1e9},
      {"peak_gflop_per_s", timing.peak_operations_per_second / 1e9},
      {"limit_share", timing.limit_share()},
      {"steady", timing.is_steady()},
      {"error", timing.error},
      {"calls", timing.calls},
      {"shape", {experts.hidden_size, experts.intermediate_size, experts.count, subject.top_k}},
      {"format", subject.formats},
      {"layout", settings::name_of(layout)},
      {"threads", info.workers.size()},
      {"isa", info.isa},
  };
  fmt::print("{}\n", line.dump());
}

void run_handoff_bench(const BenchArguments& arguments) {
  const fixtures::Shape shape = chosen_preset(arguments).shape;
  const int top_k = arguments.top_k.value_or(shape.top_k);
  print_handoffs(bench::time_handoffs(arguments.backend, shape.hidden, top_k, arguments.seconds), shape.hidden,
                 arguments.json);
}

void run_load_bench(const BenchArguments& arguments) {
  Backend backend(arguments.backend);
  print_load(bench::time_load(backend, arguments.checkpoint, arguments.activation, arguments.options),
             backend.info().workers.size(), arguments.json);
}

void run_cold_bench(const BenchArguments& arguments) {
  Backend backend(arguments.backend);
  const Subject subject = chosen_subject(arguments);
  const std::vector<std::filesystem::path> files = Checkpoint::open(arguments.checkpoint).files();
  for (bool first = true; const int tokens : arguments.tokens) {
    print_cold(bench::time_cold_calls(backend, subject.experts, files, arguments.options, subject.top_k, tokens,
                                      subject.skipped_slots, arguments.seconds),
               std::exchange(first, false), arguments.json);
  }
}

void run_phase_bench(const BenchArguments& arguments) {
  const Subject subject = chosen_subject(arguments);
  std::optional<bench::PhaseBench> timer;
  if (!arguments.plan) timer.emplace(arguments.backend, subject.experts, subject.top_k, arguments.options);
  for (const int tokens : arguments.tokens) {
    bench::CallReport report = bench::plan_phases(arguments.backend, subject.experts, subject.top_k, arguments.options,
                                                  tokens, subject.skipped_slots);
    if (timer) timer->time(report, arguments.seconds);
    print_phases(report, arguments.json);
  }
}

void run_gap_bench(const BenchArguments& arguments) {
  const Subject subject = chosen_subject(arguments);
  for (bool first = true; const bench::Caller caller : {bench::Caller::stream, bench::Caller::thread}) {
    for (const int tokens : arguments.tokens) {
      for (const int gap : arguments.gaps) {
        const bench::GapScenario scenario{caller, gap / 1e6,     arguments.guess_quality,
                                          tokens, subject.top_k, subject.skipped_slots};
        print_gap(bench::time_gaps(arguments.backend, subject.experts, arguments.options, scenario, arguments.seconds),
                  std::exchange(first, false), arguments.json);
        std::fflush(stdout);
      }
    }
  }
}

void run_wait_bench(const BenchArguments& arguments) {
  const Subject subject = chosen_subject(arguments);
  print_waits(
      bench::time_waits(arguments.backend, subject.experts, subject.top_k, arguments.options, arguments.seconds),
      arguments.json);
}

void run_queue_bench(const BenchArguments& arguments) {
  for (bool first = true; const int submitters : arguments.submitters) {
    print_queues(bench::time_queues(arguments.backend, arguments.shards, submitters, arguments.seconds),
                 std::exchange(first, false), arguments.json);
    std::fflush(stdout);
  }
}

void run_once_and_idle(const BenchArguments& arguments, double seconds) {
  Backend backend(arguments.backend);
  const Subject subject = chosen_subject(arguments);
  const Experts& experts = subject.experts;
  const Layer layer = backend.load(experts, arguments.options);
  fixtures::Random random(1);
  fixtures::Workload workload({experts.hidden_size, experts.intermediate_size, experts.count, subject.top_k}, 1,
                              random);
  layer.forward(workload.batch());
  bench::let_others_fall_asleep();
  fmt::print("idle\n");
  std::fflush(stdout);
  std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
}

void run_layer_bench(BenchArguments arguments) {
  const Subject subject = chosen_subject(arguments);
  const bool sweeps = arguments.thread_counts.size() > 1;
  bench::ThreadSweep sweep;
  bool was_steady = true;
  for (const int threads : arguments.thread_counts) {
    arguments.backend.threads = threads;
    Backend backend(arguments.backend);
    const BackendInfo info = backend.info();
    bench::LayerBench layer(backend, subject.experts, subject.top_k, arguments.options);
    if (!arguments.json) print_heading(subject, info, layer);
    for (const int tokens : arguments.tokens) {
      const bench::LayerTiming timing = layer.run(tokens, subject.skipped_slots, arguments.seconds);
      was_steady = was_steady && timing.is_steady();
      sweep.add(static_cast<int>(info.workers.size()), tokens, timing.median_seconds);
      arguments.json ? print_row_json(subject, info, layer.layout(), timing) : print_row(timing);
      std::fflush(stdout);
    }
    if (sweeps && !arguments.json) fmt::print("\n");
  }
  if (sweeps) print_recommendation(sweep, arguments.json);
  if (!was_steady && !arguments.json) {
    fmt::print(
        "\n(?) The limit changed meanwhile, or is too low: the machine is busy, the weights fit the cache, or AMX "
        "ran.\n");
  }
}

void check_seconds(const char* option, double seconds) {
  constexpr double kMostSeconds = 1e9;  // more would overflow the clock
  if (!(seconds >= 0 && seconds <= kMostSeconds)) throw CLI::ValidationError(option, "must be between 0 and 1e9");
}

// Returns false if the arguments ask for none of these.
bool run_other_measure(const BenchArguments& arguments) {
  if (arguments.phases) {
    run_phase_bench(arguments);
  } else if (!arguments.gaps.empty()) {
    run_gap_bench(arguments);
  } else if (arguments.load) {
    run_load_bench(arguments);
  } else if (arguments.cold) {
    run_cold_bench(arguments);
  } else if (arguments.cuda) {
    run_handoff_bench(arguments);
  } else if (arguments.waits) {
    run_wait_bench(arguments);
  } else if (arguments.queue) {
    run_queue_bench(arguments);
  } else if (arguments.idle) {
    run_once_and_idle(arguments, *arguments.idle);
  } else {
    return false;
  }
  return true;
}

void run_bench(BenchArguments arguments) {
  check_seconds("--seconds", arguments.seconds);
  check_seconds("--idle", arguments.idle.value_or(0));
  if (!(arguments.skipped_share >= 0 && arguments.skipped_share < 1))
    throw CLI::ValidationError("--skip", "must be at least 0 and less than 1");
  if (!(arguments.guess_quality >= 0 && arguments.guess_quality <= 1))
    throw CLI::ValidationError("--guesses", "must be between 0 and 1");
  if (!arguments.load) arguments.options.model_layers = 1;
  if (arguments.cold) arguments.options.layout = Layout::in_place;
  if (!arguments.cuda && !arguments.queue) fill_in_layer_options(arguments.options);
  for (const int threads : arguments.thread_counts) {
    arguments.backend.threads = threads;
    if (!run_other_measure(arguments)) return run_layer_bench(arguments);
  }
}

void add_mode_options(CLI::App& command, BenchArguments& arguments) {
  command.add_flag("--cuda", arguments.cuda, "Time the round trip of each hand-off to a CUDA stream instead")
      ->excludes("--checkpoint", "--skip", "--tokens", "--format", "--down-format", "--precise", "--kernels",
                 "--layout", "--quantize");
  command.add_flag("--waits", arguments.waits, "Compare ways of waiting instead")
      ->excludes("--cuda", "--tokens", "--skip");
  command.add_option("--idle", arguments.idle, "Run the layer once, print 'idle', and do nothing for this long")
      ->type_name("SECONDS")
      ->excludes("--cuda", "--waits", "--tokens", "--skip", "--seconds", "--json");
  command.add_flag("--queue", arguments.queue, "Time empty tasks through the queue instead")
      ->excludes("--cuda", "--waits", "--idle", "--model", "--shape", "--checkpoint", "--top-k", "--skip", "--tokens",
                 "--format", "--down-format", "--precise", "--kernels", "--layout", "--quantize");
  command.add_flag("--load", arguments.load, "Time loading all of the checkpoint's layers instead")
      ->needs("--checkpoint")
      ->excludes("--waits", "--idle", "--layer", "--top-k", "--skip", "--tokens", "--seconds", "--format",
                 "--down-format");
  command.add_flag("--phases", arguments.phases, "Time each phase of the layer instead")
      ->excludes("--cuda", "--waits", "--idle", "--queue", "--load");
  command
      .add_flag("--cold", arguments.cold,
                "Time calls in place from the disk instead, dropping the checkpoint from the page cache")
      ->needs("--checkpoint")
      ->excludes("--waits", "--idle", "--load", "--phases", "--layout", "--quantize");
  command.add_option("--gap", arguments.gaps, "Time reading ahead instead, with such gaps before the calls")
      ->type_name("MICROSECONDS")
      ->delimiter(',')
      ->check(CLI::Range(0, 1000000).description(""))
      ->excludes("--cuda", "--waits", "--idle", "--queue", "--load", "--phases", "--cold");
  command.add_option("--guesses", arguments.guess_quality, "The share of the guessed experts that are right")
      ->type_name("SHARE")
      ->capture_default_str()
      ->needs("--gap");
  command.add_flag("--plan", arguments.plan, "Only show how the phases are cut, without weights or threads")
      ->needs("--phases")
      ->excludes("--seconds");
  command.add_option("--topology", arguments.backend.topology, "Plan for this hwloc XML file or synthetic description")
      ->needs("--phases");
  command.add_option("--shards", arguments.shards, "Shard counts; 0 is one for each worker")
      ->delimiter(',')
      ->check(CLI::Range(0, 4096).description(""))
      ->capture_default_str()
      ->needs("--queue");
  command.add_option("--submitters", arguments.submitters, "Numbers of submitting threads")
      ->delimiter(',')
      ->check(CLI::Range(1, 1024).description(""))
      ->capture_default_str()
      ->needs("--queue");
}

void add_subject_options(CLI::App& command, BenchArguments& arguments) {
  std::vector<std::string> models;
  for (const bench::Preset& preset : bench::kPresets) models.emplace_back(preset.name);
  const auto size = CLI::Range(1, kMaxLayerWidth).description("");

  auto* model = command.add_option("--model", arguments.model, "Random weights in this model's shape")
                    ->transform(CLI::IsMember(models, CLI::ignore_case))
                    ->capture_default_str();
  auto* shape = command.add_option("--shape", arguments.shape, "Random weights: hidden, intermediate, experts, top-k")
                    ->type_name("H,I,E,K")
                    ->delimiter(',')
                    ->expected(4)
                    ->check(size)
                    ->excludes(model);
  auto* checkpoint = command.add_option("--checkpoint", arguments.checkpoint, kCheckpointHelp)->excludes(model, shape);
  command.add_option("--layer", arguments.layer, "The checkpoint's layer (default: the first with experts)")
      ->needs(checkpoint);
  add_activation_options(command, arguments.activation)->needs(checkpoint);
  command.add_option("--top-k", arguments.top_k, "Experts a token, in place of the model's")->check(size);
  command
      .add_option("--skip", arguments.skipped_share, "Skip this share of each token's experts, as a GPU's cache would")
      ->type_name("SHARE");
  add_format_option(command, "--format", arguments.format,
                    "The random weights' format, such as q8_0 or bf16 (default: q4_k, or the model's usual one)");
  add_format_option(command, "--down-format", arguments.down_format, "Another format for the down projection");
}

}  // namespace

void add_bench_command(CLI::App& app) {
  const auto arguments = std::make_shared<BenchArguments>();
  CLI::App& command = *app.add_subcommand("bench", "Time one layer");
  add_subject_options(command, *arguments);
  command.add_option("--tokens", arguments->tokens, "Batch sizes")
      ->delimiter(',')
      ->check(CLI::Range(1, 1 << 24).description(""))
      ->capture_default_str();
  command.add_option("--seconds", arguments->seconds, "Time for each batch size or other measure")
      ->capture_default_str();
  add_backend_options(command, arguments->backend, &arguments->thread_counts);
  add_layer_options(command, arguments->options);
  command.add_flag("--json", arguments->json, "Print one JSON object for each row");
  add_mode_options(command, *arguments);
  command.callback([arguments, &command] {
    if (!arguments->gaps.empty() && command.count("--tokens") == 0) arguments->tokens = {1};
    run_bench(*arguments);
  });
}

}  // namespace hostmoe::cli
