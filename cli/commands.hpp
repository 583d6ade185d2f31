// Each function adds one subcommand, which runs from its callback and reports failure by throwing.
#pragma once

#include <CLI/CLI.hpp>

#include "base/limits.hpp"
#include "hostmoe/hostmoe.hpp"
#include "settings/table.hpp"

namespace hostmoe::cli {

void add_bench_command(CLI::App& app);
void add_exec_command(CLI::App& app);
void add_info_command(CLI::App& app);
void add_inspect_command(CLI::App& app);
void add_plan_command(CLI::App& app);
void add_run_command(CLI::App& app);

// These commands are scripts, which read their own arguments. The first function only lists them in the help.
void add_tool_commands(CLI::App& app);
void become_tool_if_named(int argc, char** argv);

// For `hostmoe exec [--] PROGRAM...`, returns where the program's own arguments begin, and else null. They bypass
// CLI11, which would take some of them for ours.
char** program_to_exec(int argc, char** argv);
// Becomes that program, or returns the status with which to exit.
int exec_with_plugin(char** command);
// Gives the process the CPUs that it began with, before it becomes another program.
void restore_affinity();

// Options that several commands share. Warnings go to the standard error.
// With `thread_counts`, --threads takes a list and leaves it there.
void add_backend_options(CLI::App& command, BackendOptions& options, std::vector<int>* thread_counts = nullptr);
void add_layer_options(CLI::App& command, LayerOptions& options);
void add_leave_out_option(CLI::App& command, LayerOptions& options);
void add_top_k_option(CLI::App& command, std::optional<int>& top_k);
void add_format_option(CLI::App& command, const std::string& name, std::optional<Format>& format,
                       const std::string& description);
CLI::Option* add_activation_options(CLI::App& command, std::optional<Activation>& activation);

// Applies the environment, and says so. A command calls this first, so that what it checks and reports is what runs.
void fill_in_layer_options(LayerOptions& options);

inline constexpr const char* kCheckpointHelp = "A GGUF file or a Hugging Face folder";
inline constexpr const char* kTopKAdvice = "it does not say how many experts a token uses: give --top-k";

}  // namespace hostmoe::cli
