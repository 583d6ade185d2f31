#include "base/errors.hpp"
#include "cli/commands.hpp"
#include "cli/plan_report.hpp"
#include "settings/environment.hpp"

namespace hostmoe::cli {
namespace {

struct PlanArguments {
  std::string model;
  std::string hub_name;
  std::string hub_file;
  std::optional<Format> format;
  std::optional<int> context;
  std::optional<int> top_k;
  std::optional<Activation> activation;
  advice::MachineDescription machine;
  bool json = false;
  BackendOptions backend;
  LayerOptions options;
};

advice::Subject chosen_model(const PlanArguments& arguments) {
  advice::Subject subject = advice::find_subject(arguments.model, arguments.activation, arguments.options);
  if (arguments.top_k) subject.survey.top_k = arguments.top_k;
  if (!subject.survey.top_k) throw invalid_argument("{}: {}", arguments.model, kTopKAdvice);
  if (const std::optional<int> longest = subject.backbone.longest_context; longest && arguments.context > longest)
    throw invalid_argument("--context exceeds the model's limit of {} tokens", *longest);
  if (arguments.options.quantize_bits != 0 && (subject.is_gguf || arguments.format))
    throw invalid_argument("llama.cpp needs room for a GGUF file as it is: give --format in place of quantizing it");
  if (!arguments.format) return subject;
  if (!advice::is_gguf_type(*arguments.format))
    throw invalid_argument("--format takes one of GGUF's types, which {} is not", format_name(*arguments.format));
  return advice::as_gguf(subject, *arguments.format, arguments.options);
}

// Only whole files on this machine show how fast their disk is.
std::optional<double> disk_rate_for(const PlanReport& report) {
  const advice::Subject& subject = report.subject;
  if (report.fit.fits || report.described.ram || subject.basis != advice::Basis::files || subject.files.empty())
    return std::nullopt;
  try {
    return advice::measure_disk_rate(subject.files);
  } catch (const Error&) {
    return std::nullopt;  // The report then names the rate that it assumes.
  }
}

void plan(const PlanArguments& arguments) {
  const advice::Subject subject = chosen_model(arguments);
  const LayerOptions& options = arguments.options;
  Backend backend(arguments.backend);
  const BackendInfo info = backend.info();
  const advice::Machine machine = advice::find_machine(arguments.machine, static_cast<int>(info.workers.size()));
  PlanReport report{.name = arguments.hub_name.empty()
                                ? arguments.model
                                : arguments.hub_name + (arguments.hub_file.empty() ? "" : "/") + arguments.hub_file,
                    .subject = subject,
                    .options = options,
                    .described = arguments.machine,
                    .machine = machine,
                    .fit = advice::find_fit(subject, machine, arguments.context, options),
                    .isa = info.isa};
  report.holdings = advice::find_holdings(subject, machine, report.fit, backend, options);
  if (!report.fit.fits) report.alternatives = advice::find_alternatives(subject, machine, arguments.context);
  if (report.fit.can_run) {
    report.measured_disk_rate = disk_rate_for(report);
    try {
      advice::LayerTimer timer(backend, options, true);
      report.rates = advice::estimate_rates(subject, machine, report.fit, report.holdings, timer,
                                            report.measured_disk_rate.value_or(advice::kDiskRate));
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::out_of_memory) throw;
      fmt::print(stderr,
                 "hostmoe: warning: there are no rates, since too little memory is free here to time a layer\n");
    }
    report.commands = advice::commands_for(subject, machine, report.fit, report.rates,
                                           {arguments.backend, options, arguments.hub_name, arguments.hub_file});
  }
  (arguments.json ? print_plan_json : print_plan_text)(report);
}

void add_size_option(CLI::App& command, const std::string& name, std::optional<double>& bytes,
                     const std::string& help) {
  const auto parse = [name, &bytes](const std::string& text) {
    const std::optional<std::uint64_t> size = settings::parse_size(text);
    if (!size) throw CLI::ValidationError(name, fmt::format("'{}' is not a size with a unit, such as 24GB", text));
    bytes = static_cast<double>(*size);
  };
  command.add_option_function<std::string>(name, parse, help)->type_name("SIZE");
}

void add_machine_options(CLI::App& command, advice::MachineDescription& machine) {
  add_size_option(command, "--ram", machine.ram, "The memory, such as 128GB (default: what is free here)");
  add_size_option(command, "--vram", machine.vram,
                  "The GPU's, or 0 for none (default: what is free on the first here)");
  command.add_option("--cores", machine.cores, "So many cores like this machine's")
      ->check(CLI::Range(1, 4096).description(""));
  const auto set_rate = [&machine](int rate) { machine.memory_rate = rate * 1e9; };
  command.add_option_function<int>("--bandwidth", set_rate, "The most that their memory gives, in GB/s")
      ->check(CLI::Range(1, 1 << 20).description(""));
}

}  // namespace

void add_plan_command(CLI::App& app) {
  const auto arguments = std::make_shared<PlanArguments>();
  CLI::App& command = *app.add_subcommand("plan", "Say whether a model fits, how fast it will be, and what to run");
  command
      .add_option("model", arguments->model,
                  "A GGUF file, also if cut after its header; a folder, also with only config.json; a preset of bench; "
                  "or, with the Python package, ORG/NAME or ORG/NAME:QUANT on the hub")
      ->required();
  add_machine_options(command, arguments->machine);
  command.add_option("--context", arguments->context, "Tokens to keep (default: the most that fit, up to 32768)")
      ->check(CLI::Range(1, 1 << 30).description(""));
  add_format_option(command, "--format", arguments->format, "Plan for a GGUF file of the model in this format");
  command.add_flag("--json", arguments->json, "Print one JSON object");
  add_top_k_option(command, arguments->top_k);
  add_activation_options(command, arguments->activation);
  add_backend_options(command, arguments->backend);
  add_layer_options(command, arguments->options);
  // The Python package fetches a model's headers into a folder of its own, and says here what they stand for.
  command.add_option("--hub-name", arguments->hub_name)->group("");
  command.add_option("--hub-file", arguments->hub_file)->group("");
  command.callback([arguments] {
    fill_in_layer_options(arguments->options);
    plan(*arguments);
  });
}

}  // namespace hostmoe::cli
