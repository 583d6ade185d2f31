// Options and names that several commands share.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "cli/commands.hpp"
#include "cli/progress.hpp"
#include "settings/environment.hpp"
#include "settings/fill_in.hpp"

namespace hostmoe::cli {
namespace {

void add_id_list(CLI::App& command, const std::string& name, std::vector<int>& ids, const std::string& description) {
  const auto parse = [name, &ids](const std::string& text) {
    try {
      ids = topology::parse_ids(text);
    } catch (const Error& error) {
      throw CLI::ValidationError(name, error.what());
    }
  };
  command.add_option_function<std::string>(name, parse, description)->type_name("LIST");
}

// An option that is given wins over its variable, even if it names the default.
template <class T>
void add_choice(CLI::App& command, const std::string& name, T& value, bool& from_environment, settings::Names choices,
                const std::string& description) {
  const auto choose = [&value, &from_environment](const std::string& word) {
    value = settings::parse<T>(word);
    from_environment = false;
  };
  command.add_option_function<std::string>(name, choose, description)
      ->transform(settings::canonical_name)
      ->check(CLI::IsMember(std::vector<std::string>(choices.begin(), choices.end())));
}

// A file's name, such as Q4_K_M or UD-IQ3_XXS, tells only the format that most of its tensors have.
std::optional<Format> format_in_file_name(std::string name) {
  name = settings::canonical_name(name);
  if (name.starts_with("ud_")) name.erase(0, 3);
  constexpr std::pair<std::string_view, Format> kMixtures[] = {
      {"iq2_m", Format::iq2_s}, {"iq3_xs", Format::iq3_s}, {"iq3_m", Format::iq3_s}, {"fp16", Format::f16}};
  for (const auto& [mixture, format] : kMixtures) {
    if (name == mixture) return format;
  }
  return find_format(name) ? find_format(name) : find_format(name.substr(0, name.rfind('_')));
}

}  // namespace

void add_format_option(CLI::App& command, const std::string& name, std::optional<Format>& format,
                       const std::string& description) {
  const auto choose = [name, &format](const std::string& word) {
    format = find_format(word);
    if (format) return;
    if (const std::optional<Format> meant = format_in_file_name(word)) {
      throw CLI::ValidationError(
          name, fmt::format("{} is not the format of a tensor: did you mean {}?", word, format_name(*meant)));
    }
    std::vector<std::string_view> names;
    for (const Format known : all_formats()) names.push_back(format_name(known));
    throw CLI::ValidationError(name, fmt::format("{} is not among the formats: {}", word, fmt::join(names, ", ")));
  };
  command.add_option_function<std::string>(name, choose, description)->type_name("FORMAT");
}

void add_top_k_option(CLI::App& command, std::optional<int>& top_k) {
  command.add_option("--top-k", top_k, "Experts a token, in place of the model's")
      ->check(CLI::Range(1, kMaxTopK).description(""));
}

void add_backend_options(CLI::App& command, BackendOptions& options, std::vector<int>* thread_counts) {
  const std::string workers = "Workers (default, or 0: HOSTMOE_THREADS, or one for each physical core)";
  (thread_counts != nullptr
       ? command.add_option("--threads", *thread_counts, workers + "; several are compared")->delimiter(',')
       : command.add_option("--threads", options.threads, workers))
      ->check(CLI::Range(0, 4096).description(""));
  add_id_list(command, "--cpus", options.cpus, "Use only these CPUs, such as 0-3,8");
  add_id_list(command, "--nodes", options.nodes, "Use only the CPUs of these NUMA nodes");
  auto* ranks = command.add_option("--ranks", options.ranks, "Divide the cores between this many processes");
  ranks->needs(command.add_option("--rank", options.rank, "This process's share, from 0")->needs(ranks));
  command.add_flag_callback(
      "--no-pin", [&options] { options.pin = false; }, "Let the scheduler move the workers");
  command.add_option_function<int>(
      "--spin-us", [&options](int length) { options.spin_budget = std::chrono::microseconds(length); },
      "Spin this long before sleeping (default: adapt)");
  command.add_option("--isa", options.isa, "Instruction set, such as avx2 (default: HOSTMOE_ISA, or the best)");
  command
      .add_option_function<std::size_t>(
          "--workspace-mib", [&options](std::size_t size) { options.workspace_limit = size << 20U; },
          "Bound the scratch memory of calls (default, or 0: 900)")
      ->check(CLI::Range(0, 1 << 30).description(""));
  command.add_flag_callback(
      "--no-huge-pages", [&options] { options.huge_pages = false; }, "Keep weights and workspace on small pages");
}

void add_layer_options(CLI::App& command, LayerOptions& options) {
  options.progress = progress_bar();
  FromEnvironment& unnamed = options.from_environment;
  const auto set_precise = [&options](std::int64_t count) {
    options.precise = count > 0;
    options.from_environment.precise = false;
  };
  command.add_flag_function("--precise,!--no-precise", set_precise, "Keep activations in float");
  add_choice(command, "--kernels", options.kernels, unnamed.kernels, settings::kKernels, "Who multiplies");
  add_choice(command, "--layout", options.layout, unnamed.layout, settings::kLayouts, "How the weights are held");
  add_choice(command, "--quantize", options.quantize_bits, unnamed.quantize_bits, settings::kQuantizeBits,
             "Round float weights to this many bits");
  command.add_flag_callback(
      "--no-memory-check", [&options] { options.check_memory = false; }, "Load even what exceeds the free memory");
}

// The command's weights come from a checkpoint or own their arrays, so nothing keeps them from staying in place.
void fill_in_layer_options(LayerOptions& options) {
  const settings::Filled<LayerOptions> filled = settings::fill_in(options);
  for (const std::string& note : filled.notes) fmt::print(stderr, "hostmoe: {}\n", note);
  options = filled.options;
}

void add_leave_out_option(CLI::App& command, LayerOptions& options) {
  add_id_list(command, "--leave-out", options.left_out, "Experts not to load, such as 0-31,40");
}

// CLI11 runs these callbacks in the order in which they are added, so the kind comes first.
CLI::Option* add_activation_options(CLI::App& command, std::optional<Activation>& activation) {
  std::map<std::string, ActivationKind> kinds;
  for (const auto& traits : detail::kActivations) kinds.emplace(traits.name, traits.kind);
  auto* kind = command
                   .add_option_function<std::string>(
                       "--activation",
                       [&activation, kinds](const std::string& name) { activation = Activation{kinds.at(name)}; },
                       "In place of the architecture's")
                   ->check(CLI::IsMember(kinds));
  const auto add_constant = [&](const char* name, float Activation::*constant, const char* description) {
    const auto set = [&activation, constant](float value) {
      if (activation) (*activation).*constant = value;
    };
    command.add_option_function<float>(name, set, description)->needs(kind);
  };
  add_constant("--limit", &Activation::limit, "Where the activation clamps, or inf (default: the checkpoint's)");
  add_constant("--alpha", &Activation::alpha,
               "The factor in swiglu_oai's sigmoid, or situ's cap on the gate (default: the checkpoint's)");
  return kind;
}

}  // namespace hostmoe::cli
