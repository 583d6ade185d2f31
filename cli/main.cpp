#include <fmt/format.h>

#include <cstdio>
#include <exception>
#include <new>

#include "cli/commands.hpp"
#include "topology/id_list.hpp"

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

}  // namespace

void add_backend_options(CLI::App& command, BackendOptions& options) {
  options.log = [](std::string_view message) { fmt::print(stderr, "hostmoe: warning: {}\n", message); };
  command.add_option("--threads", options.threads, "Workers (default, or 0: one for each physical core)")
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
  command.add_option("--isa", options.isa, "Instruction set: portable or avx2 (default: the best)");
}

void add_layer_options(CLI::App& command, LayerOptions& options) {
  static const std::map<std::string, Kernels> kChoices = {
      {"auto", Kernels::automatic}, {"builtin", Kernels::builtin}, {"onednn", Kernels::onednn}};
  command.add_flag("--precise", options.precise, "Keep activations in float");
  command
      .add_option_function<std::string>(
          "--kernels", [&options](const std::string& name) { options.kernels = kChoices.at(name); },
          "Who multiplies (default: auto)")
      ->check(CLI::IsMember(kChoices));
}

// CLI11 runs these callbacks in the order in which they are added, so the kind comes first.
CLI::Option* add_activation_options(CLI::App& command, std::optional<Activation>& activation) {
  static const std::map<std::string, ActivationKind> kKinds = {{"swiglu", ActivationKind::swiglu},
                                                               {"swiglu_capped", ActivationKind::swiglu_capped},
                                                               {"swiglu_oai", ActivationKind::swiglu_oai},
                                                               {"geglu", ActivationKind::geglu},
                                                               {"relu2", ActivationKind::relu2}};
  auto* kind =
      command
          .add_option_function<std::string>(
              "--activation", [&activation](const std::string& name) { activation = Activation{kKinds.at(name)}; },
              "In place of the architecture's")
          ->check(CLI::IsMember(kKinds));
  const auto add_constant = [&](const char* name, float Activation::*constant, const char* description) {
    const auto set = [&activation, constant](float value) {
      if (activation) (*activation).*constant = value;
    };
    command.add_option_function<float>(name, set, description)->needs(kind);
  };
  add_constant("--limit", &Activation::limit, "Where the activation clamps (default: 7 for swiglu_oai, else nowhere)");
  add_constant("--alpha", &Activation::alpha, "The factor in swiglu_oai's sigmoid (default: 1.702)");
  return kind;
}

namespace {

constexpr int kFailure = 1;
constexpr int kUsageError = 2;

// CLI11 would take an empty value, as from an unset shell variable, for 0 or for no value, and read 010 as octal.
void read_values_strictly(CLI::App& command) {
  const auto refuse_empty = [](const std::string& value) { return value.empty() ? "the value is empty" : ""; };
  const auto drop_leading_zeros = [](std::string value) {
    while (value.size() > 1 && value[0] == '0' && value[1] >= '0' && value[1] <= '9') value.erase(0, 1);
    return value;
  };
  for (CLI::Option* option : command.get_options()) {
    if (option->get_expected_min() == 0) continue;
    option->check(refuse_empty);
    if (option->get_type_name().starts_with("INT") || option->check_lname("shape"))
      option->transform(drop_leading_zeros);
  }
}

int dispatch(int argc, char** argv) {
  CLI::App app("Runs the routed experts of Mixture-of-Experts models on the CPU.", "hostmoe");
  app.set_version_flag("--version", HOSTMOE_VERSION);
  app.require_subcommand(0, 1);
  add_bench_command(app);
  add_run_command(app);
  add_info_command(app);
  for (CLI::App* command : app.get_subcommands({})) read_values_strictly(*command);
  try {
    app.parse(argc, argv);
    if (app.get_subcommands().empty()) throw CLI::RequiredError("A command (bench, run or info)");
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kUsageError;
  }
  if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) throw Error("cannot write to the standard output");
  return 0;
}

}  // namespace
}  // namespace hostmoe::cli

int main(int argc, char** argv) {
  try {
    return hostmoe::cli::dispatch(argc, argv);
  } catch (const std::bad_alloc&) {
    std::fputs("hostmoe: out of memory\n", stderr);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "hostmoe: %s\n", error.what());
  }
  return hostmoe::cli::kFailure;
}
