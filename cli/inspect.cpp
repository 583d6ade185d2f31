#include "advice/rates.hpp"
#include "base/errors.hpp"
#include "bench/layer/held_formats.hpp"
#include "cli/commands.hpp"
#include "cli/json.hpp"
#include "cli/sizes.hpp"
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

// It is of the experts alone, on this machine.
struct Verdict {
  std::optional<std::size_t> free = topology::read_free_memory();
  std::optional<bool> fits{};
  std::optional<double> rate{};
  std::optional<double> rate_from_disk{};  // This is in place, if the files exceed the memory.
};

Verdict judge(const advice::Survey& survey, const checkpoint::Model& model, const LayerOptions& options,
              Backend& backend) {
  Verdict verdict;
  if (!survey.refused.empty()) return verdict;
  const auto free = static_cast<double>(verdict.free.value_or(0));
  const bool is_in_place = options.layout == Layout::in_place;
  if (verdict.free) verdict.fits = (is_in_place ? survey.stored() : survey.bytes()) <= free;
  if (!survey.top_k) return verdict;

  advice::LayerTimer timer(backend, options, false);
  const auto seconds_in = [&](Layout layout) {
    std::vector<advice::Holding> holdings;
    for (const advice::LayerGroup& group : survey.groups) holdings.push_back({&group, group.count(), layout});
    return advice::expert_seconds(survey, holdings, {}, timer).decoding;
  };
  try {
    verdict.rate = 1 / seconds_in(options.layout);
    const double missing = advice::bytes_beyond_memory(survey.stored(), free) * survey.token_share();
    if (verdict.fits == false && missing > 0)
      verdict.rate_from_disk = 1 / (missing / advice::measure_disk_rate(model.files()) + seconds_in(Layout::in_place));
  } catch (const Error& error) {
    fmt::print(stderr, "hostmoe: warning: cannot estimate the {}: {}\n",
               verdict.rate ? "rate from disk" : "decode rate", error.what());
  }
  return verdict;
}

void print_survey_json(const advice::Survey& survey, const Verdict& verdict, const BackendInfo& info) {
  Json groups = Json::array();
  for (const auto& [experts, layers, memory, stored] : survey.groups) {
    groups.push_back({{"layers", layers},
                      {"experts", experts.count},
                      {"hidden_size", experts.hidden_size},
                      {"intermediate_size", experts.intermediate_size},
                      {"format", bench::formats_of(experts)},
                      {"activation", detail::traits_of(experts.activation.kind).name},
                      {"limit", experts.activation.limit},
                      {"bias", !experts.down.bias.empty()},
                      {"memory_bytes", memory}});
  }
  Json refused = Json::array();
  for (const auto& [layer, cause] : survey.refused) refused.push_back({{"layer", layer}, {"error", cause}});
  print_json({{"groups", groups},
              {"refused", refused},
              {"top_k", or_null(survey.top_k)},
              {"memory_bytes", survey.memory()},
              {"free_memory_bytes", or_null(verdict.free)},
              {"tokens_per_s", or_null(verdict.rate)},
              {"fits", or_null(verdict.fits)},
              {"tokens_per_s_from_disk", or_null(verdict.rate_from_disk)},
              {"threads", info.workers.size()},
              {"isa", info.isa}});
}

void print_survey_text(const advice::Survey& survey, const Verdict& verdict, const BackendInfo& info) {
  constexpr const char* kRow = "{:>7} {:>7} {:>12}  {:<23} {:<24} {:>10}  {}\n";
  fmt::print(kRow, "experts", "hidden", "intermediate", "format", "activation", "each layer", "layers");
  for (const auto& [experts, layers, memory, stored] : survey.groups) {
    std::string activation(detail::traits_of(experts.activation.kind).name);
    if (experts.activation.limit != 0) activation += fmt::format(" to {}", experts.activation.limit);
    if (!experts.down.bias.empty()) activation += ", biases";
    fmt::print(kRow, experts.count, experts.hidden_size, experts.intermediate_size, bench::formats_of(experts),
               activation, size_text(static_cast<double>(memory)), topology::format_ids(layers));
  }
  fmt::print("\nmemory: {} for the experts{}\n", size_text(static_cast<double>(survey.memory())),
             verdict.free ? fmt::format(", of {} free", size_text(static_cast<double>(*verdict.free))) : "");
  if (verdict.free && survey.memory() > *verdict.free) {
    fmt::print(
        "        what does not fit is computed in place, from disk; `hostmoe plan` counts the GPU too, and names "
        "formats that fit\n");
  }
  if (verdict.rate) {
    fmt::print("decode: about {:.1f} tokens a second for the experts alone, in memory (top-{}, {} threads, {})\n",
               *verdict.rate, survey.top_k.value_or(1), info.workers.size(), info.isa);
  } else if (!survey.top_k) {
    fmt::print("decode: {}\n", kTopKAdvice);
  }
  if (verdict.rate_from_disk) {
    fmt::print("        about {:.1f} in place, since the memory holds only part of their {}, if routing is even\n",
               *verdict.rate_from_disk, size_text(survey.stored()));
  }
}

void inspect(const InspectArguments& arguments) {
  const checkpoint::OpenModel opened(arguments.checkpoint, checkpoint::Download::finished);
  advice::Survey survey = advice::survey_of(opened, opened.model->layers(), arguments.activation, arguments.options);
  if (arguments.top_k) survey.top_k = arguments.top_k;
  for (const std::string& warning : survey.warnings) fmt::print(stderr, "hostmoe: warning: {}\n", warning);
  Backend backend(arguments.backend);
  const Verdict verdict = judge(survey, *opened.model, arguments.options, backend);
  if (arguments.json) {
    print_survey_json(survey, verdict, backend.info());
  } else if (!survey.groups.empty()) {
    print_survey_text(survey, verdict, backend.info());
  }
  survey.check_none_refused();
}

}  // namespace

void add_inspect_command(CLI::App& app) {
  const auto arguments = std::make_shared<InspectArguments>();
  CLI::App& command = *app.add_subcommand("inspect", "Show a checkpoint's experts, layer by layer");
  command.add_option("checkpoint", arguments->checkpoint, kCheckpointHelp)->required();
  add_top_k_option(command, arguments->top_k);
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
