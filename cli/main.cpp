
#include <cstdio>
#include <exception>
#include <new>

#include "base/errors.hpp"
#include "cli/commands.hpp"
#include "settings/environment.hpp"

namespace hostmoe::cli {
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

std::string describe_variables() {
  std::string text = "Environment variables, for every front end:";
  for (const settings::Setting& row : settings::kTable) {
    text += fmt::format("\n  {:<21} {} ({}; default: {})", row.name, row.meaning, allowed_values(row), row.if_unset);
  }
  return text;
}

int dispatch(int argc, char** argv) {
  if (char** program = program_to_exec(argc, argv)) return exec_with_plugin(program);
  become_tool_if_named(argc, argv);
  CLI::App app("Runs the routed experts of Mixture-of-Experts models on the CPU.", "hostmoe");
  app.set_version_flag("--version", HOSTMOE_VERSION);
  app.require_subcommand(0, 1);
  add_plan_command(app);
  add_exec_command(app);
  add_tool_commands(app);
  add_bench_command(app);
  add_run_command(app);
  add_inspect_command(app);
  add_info_command(app);
  app.footer(describe_variables());  // The commands would inherit it if it were set before them.
  for (CLI::App* command : app.get_subcommands({})) read_values_strictly(*command);
  try {
    app.parse(argc, argv);
    if (app.get_subcommands().empty()) throw CLI::RequiredError("A command (plan, exec, compare, bench and others)");
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kUsageError;
  }
  if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) throw other_error("cannot write to the standard output");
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
