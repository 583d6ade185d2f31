
#include <set>

#include "base/errors.hpp"
#include "bench/layer/disk.hpp"
#include "bench/layer/estimate.hpp"
#include "bench/layer/held_formats.hpp"
#include "cli/commands.hpp"
#include "cli/json.hpp"
#include "topology/free_memory.hpp"
#include "topology/id_list.hpp"

namespace hostmoe::cli {
namespace {

struct InspectArguments {
  std::string checkpoint;
  std::optional<Activation> activation;
  std::optional<int> top_k;
  bool json = false;
  BackendOptions backend;
  LayerOptions options;
};

// Layers that are alike.
struct Group {
  Json traits;
  std::vector<int> layers;
};

struct Survey {
  std::vector<Group> groups;
  Json refused = Json::array();
  std::optional<int> top_k;
  std::size_t memory = 0;
  std::optional<double> seconds;  // for a token, through all layers

  // These are the experts' sizes in the files: of all, and of those that one token uses.
  double stored_bytes = 0;
  double token_bytes = 0;

  std::optional<bool> fits{};
  std::optional<double> seconds_from_disk{};  // This is for a token in place, if the files exceed the memory.
};

// With even routing, the page cache holds the same share of a token's experts as of all. Real routing favours some
// experts, and does better.
double estimate_from_disk(const Survey& result, const Checkpoint& checkpoint, const InspectArguments& arguments,
                          Backend& backend, double free) {
  // These are about the size of a matrix, and enough of them to even out the disk's delays.
  constexpr int kExtents = 64;
  constexpr std::size_t kExtentBytes = std::size_t{2} << 20;
  fixtures::Random random(1);
  const double reading = bench::time_reads(checkpoint.files(), kExtents, kExtentBytes, bench::Reading::direct, random);
  double seconds = (1 - free / result.stored_bytes) * result.token_bytes / (kExtents * kExtentBytes) * reading;

  const LayerOptions& asked = arguments.options;
  bench::DecodeEstimator in_place(backend,
                                  {.precise = asked.precise, .kernels = asked.kernels, .layout = Layout::in_place});
  for (const Group& group : result.groups) {
    const Experts experts = checkpoint.experts(group.layers.front(), arguments.activation);
    seconds += static_cast<double>(group.layers.size()) *
               in_place.seconds(experts, std::min(result.top_k.value_or(1), experts.count));
  }
  return seconds;
}

void judge_fit(Survey& result, const Checkpoint& checkpoint, const InspectArguments& arguments, Backend& backend) {
  const std::optional<std::size_t> free_bytes = topology::read_free_memory();
  if (!free_bytes || !result.refused.empty()) return;
  const auto free = static_cast<double>(*free_bytes);
  const bool is_in_place = arguments.options.layout == Layout::in_place;
  result.fits = (is_in_place ? result.stored_bytes : static_cast<double>(result.memory)) <= free;
  if (*result.fits || !result.seconds || result.stored_bytes <= free) return;
  try {
    result.seconds_from_disk = estimate_from_disk(result, checkpoint, arguments, backend, free);
  } catch (const Error& error) {
    fmt::print(stderr, "hostmoe: warning: cannot estimate the rate from disk: {}\n", error.what());
  }
}

Json traits_of(const Experts& experts, std::size_t memory) {
  const Activation& activation = experts.activation;
  return {{"experts", experts.count},
          {"hidden_size", experts.hidden_size},
          {"intermediate_size", experts.intermediate_size},
          {"format", bench::formats_of(experts)},
          {"activation", detail::traits_of(activation.kind).name},
          {"limit", activation.limit},
          {"bias", !experts.down.bias.empty()},
          {"memory_bytes", memory}};
}

Survey survey(const Checkpoint& checkpoint, const InspectArguments& arguments, Backend& backend) {
  Survey result{.groups = {}, .top_k = arguments.top_k ? arguments.top_k : checkpoint.top_k(), .seconds = {}};
  if (result.top_k) result.seconds = 0;
  bench::DecodeEstimator estimator(backend, arguments.options);
  std::set<std::string> warnings;
  for (const int layer : checkpoint.layers()) {
    Experts experts;
    std::size_t memory = 0;
    try {
      experts = checkpoint.experts(layer, arguments.activation);
      memory = bench::memory_needed(experts, arguments.options);
    } catch (const Error& error) {
      result.refused.push_back({{"layer", layer}, {"error", error.what()}});
      continue;
    }
    if (!experts.warning.empty() && warnings.insert(experts.warning).second)
      fmt::print(stderr, "hostmoe: warning: {}\n", experts.warning);
    const Json traits = traits_of(experts, memory);
    const auto alike = std::ranges::find(result.groups, traits, &Group::traits);
    (alike != result.groups.end() ? *alike : result.groups.emplace_back(Group{traits, {}})).layers.push_back(layer);
    result.memory += memory;
    const int used = std::min(result.top_k.value_or(0), experts.count);
    const auto stored = static_cast<double>(bench::memory_needed(experts, {.left_out = arguments.options.left_out}));
    result.stored_bytes += stored;
    result.token_bytes += stored * used / experts.count;
    try {
      if (result.seconds) *result.seconds += estimator.seconds(experts, std::min(*result.top_k, experts.count));
    } catch (const Error& error) {
      fmt::print(stderr, "hostmoe: warning: cannot estimate the decode rate: {}\n", error.what());
      result.seconds.reset();
    }
  }
  if (!result.refused.empty()) result.seconds.reset();
  judge_fit(result, checkpoint, arguments, backend);
  return result;
}

void print_survey_json(const Survey& result, const BackendInfo& info) {
  Json groups = Json::array();
  for (const Group& group : result.groups) {
    groups.push_back({{"layers", group.layers}});
    groups.back().update(group.traits);
  }
  const Json all = {{"groups", groups},
                    {"refused", result.refused},
                    {"top_k", or_null(result.top_k)},
                    {"memory_bytes", result.memory},
                    {"free_memory_bytes", or_null(topology::read_free_memory())},
                    {"tokens_per_s", result.seconds ? Json(1 / *result.seconds) : Json()},
                    {"fits", or_null(result.fits)},
                    {"tokens_per_s_from_disk", result.seconds_from_disk ? Json(1 / *result.seconds_from_disk) : Json()},
                    {"threads", info.workers.size()},
                    {"isa", info.isa}};
  fmt::print("{}\n", all.dump(-1, ' ', false, Json::error_handler_t::replace));
}

std::string size_text(std::size_t bytes) {
  const auto size = static_cast<double>(bytes);
  return size < 1e9 ? fmt::format("{:.1f} MB", size / 1e6) : fmt::format("{:.2f} GB", size / 1e9);
}

void print_survey_text(const Survey& result, const BackendInfo& info) {
  constexpr const char* kRow = "{:>7} {:>7} {:>12}  {:<23} {:<24} {:>10}  {}\n";
  fmt::print(kRow, "experts", "hidden", "intermediate", "format", "activation", "each layer", "layers");
  for (const auto& [traits, layers] : result.groups) {
    std::string activation = traits["activation"];
    if (traits["limit"] != 0) activation += fmt::format(" to {}", traits["limit"].get<float>());
    if (traits["bias"] == true) activation += ", biases";
    fmt::print(kRow, traits["experts"].dump(), traits["hidden_size"].dump(), traits["intermediate_size"].dump(),
               traits["format"].get<std::string>(), activation, size_text(traits["memory_bytes"]),
               topology::format_ids(layers));
  }
  const std::optional<std::size_t> free = topology::read_free_memory();
  fmt::print("\nmemory: {} for the experts{}\n", size_text(result.memory),
             free ? fmt::format(", of {} free", size_text(*free)) : "");
  if (free && result.memory > *free)
    fmt::print("        that is too much for a copy: by default, layers that do not fit are computed in place\n");
  if (result.seconds) {
    fmt::print("decode: about {:.1f} tokens a second for the experts alone, in memory (top-{}, {} threads, {})\n",
               1 / *result.seconds, *result.top_k, info.workers.size(), info.isa);
  } else if (!result.top_k) {
    fmt::print("decode: the checkpoint does not say how many experts a token uses: give --top-k\n");
  }
  if (result.seconds_from_disk) {
    fmt::print("        about {:.1f} in place, since the memory holds only part of their {}, if routing is even\n",
               1 / *result.seconds_from_disk, size_text(static_cast<std::size_t>(result.stored_bytes)));
  }
}

void inspect(const InspectArguments& arguments) {
  const Checkpoint checkpoint = Checkpoint::open(arguments.checkpoint);
  if (checkpoint.layers().empty()) (void)checkpoint.experts(0);  // throws the cause
  Backend backend(arguments.backend);
  const Survey result = survey(checkpoint, arguments, backend);
  if (arguments.json) {
    print_survey_json(result, backend.info());
  } else if (!result.groups.empty()) {
    print_survey_text(result, backend.info());
  }
  if (!result.refused.empty()) {
    throw other_error("{} of {} layers cannot run; layer {}: {}", result.refused.size(), checkpoint.layers().size(),
                      result.refused[0]["layer"].dump(), result.refused[0]["error"].get<std::string>());
  }
}

}  // namespace

void add_inspect_command(CLI::App& app) {
  const auto arguments = std::make_shared<InspectArguments>();
  CLI::App& command =
      *app.add_subcommand("inspect", "Show a checkpoint's experts, their memory and the speed to expect");
  command.add_option("checkpoint", arguments->checkpoint, kCheckpointHelp)->required();
  command.add_option("--top-k", arguments->top_k, "Experts a token, in place of the model's")
      ->check(CLI::Range(1, kMaxTopK).description(""));
  add_activation_options(command, arguments->activation);
  add_backend_options(command, arguments->backend);
  add_layer_options(command, arguments->options);
  add_leave_out_option(command, arguments->options);
  command.add_flag("--json", arguments->json, "Print one JSON object");
  command.callback([arguments] {
    fill_in_layer_options(arguments->options);
    inspect(*arguments);
  });
}

}  // namespace hostmoe::cli
