// Each function adds one subcommand, which runs from its callback and reports failure by throwing.
#pragma once

#include <CLI/CLI.hpp>

#include "hostmoe/hostmoe.hpp"

namespace hostmoe::cli {

void add_bench_command(CLI::App& app);
void add_info_command(CLI::App& app);
void add_run_command(CLI::App& app);

// Options that several commands share. Warnings go to the standard error.
void add_backend_options(CLI::App& command, BackendOptions& options);
void add_layer_options(CLI::App& command, LayerOptions& options);
CLI::Option* add_activation_options(CLI::App& command, std::optional<Activation>& activation);

inline const char* handoff_name(Handoff handoff) {
  return handoff == Handoff::host_functions ? "host_functions" : "memory_operations";
}

}  // namespace hostmoe::cli
