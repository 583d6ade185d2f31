// Prints what `hostmoe plan` has worked out.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "advice/commands.hpp"

namespace hostmoe::cli {

struct PlanReport {
  std::string name;
  const advice::Subject& subject;
  const LayerOptions& options;
  advice::MachineDescription described;
  advice::Machine machine;
  advice::Fit fit;
  std::string isa;
  std::vector<advice::Holding> holdings{};
  std::optional<advice::Rates> rates{};  // It is unset if the model cannot run, or cannot be timed here.
  std::optional<double> measured_disk_rate{};
  std::vector<advice::Alternative> alternatives{};
  std::vector<advice::Command> commands{};
};

void print_plan_text(const PlanReport& report);
void print_plan_json(const PlanReport& report);

}  // namespace hostmoe::cli
