#include <fmt/format.h>

#include <map>

#include "cli/commands.hpp"
#include "cli/json.hpp"
#include "topology/id_list.hpp"

namespace hostmoe::cli {
namespace {

struct InfoArguments {
  BackendOptions backend;
  bool json = false;
};

// The hand-off that the first GPU gets, or why there is none.
struct CudaStatus {
  explicit CudaStatus(const Backend& backend) {
    try {
      handoff = settings::name_of(backend.probe_cuda());
    } catch (const Error& error) {
      obstacle = error.what();
    }
  }

  std::string handoff;
  std::string obstacle;
};

void print_info_text(const BackendInfo& info, const CudaStatus& cuda) {
  fmt::print("ISA      {}\noneDNN   {}\nStreams  {}\nWorkers  {}, {}\n", info.isa, info.onednn_version,
             cuda.handoff.empty() ? cuda.obstacle : "hand-off by " + cuda.handoff, info.workers.size(),
             info.pinned ? "pinned" : "not pinned");
  std::map<std::optional<int>, std::vector<int>> cpus_of_node;
  for (const WorkerInfo& worker : info.workers) cpus_of_node[worker.node].push_back(worker.cpu);
  for (const auto& [node, cpus] : cpus_of_node) {
    fmt::print("  {}: CPUs {}\n", node ? fmt::format("node {}", *node) : "no node", topology::format_ids(cpus));
  }
  fmt::print("Why\n");
  for (const std::string& note : info.notes) fmt::print("  {}\n", note);
  if (!info.warnings.empty()) fmt::print("Warnings\n");
  for (const std::string& warning : info.warnings) fmt::print("  {}\n", warning);
}

void print_info_json(const BackendInfo& info, const CudaStatus& cuda) {
  Json workers = Json::array();
  for (const WorkerInfo& worker : info.workers) {
    workers.push_back({{"cpu", worker.cpu}, {"node", or_null(worker.node)}});
  }
  const Json all = {{"isa", info.isa},
                    {"onednn", info.onednn_version},
                    {"cuda_handoff", cuda.handoff.empty() ? Json() : Json(cuda.handoff)},
                    {"workers", workers},
                    {"pinned", info.pinned},
                    {"notes", info.notes},
                    {"warnings", info.warnings}};
  fmt::print("{}\n", all.dump());
}

}  // namespace

void add_info_command(CLI::App& app) {
  const auto arguments = std::make_shared<InfoArguments>();
  CLI::App& command = *app.add_subcommand("info", "Show the kernels in use, and where workers and memory go");
  add_backend_options(command, arguments->backend);
  arguments->backend.log = [](std::string_view) {};  // warnings are part of the report
  command.add_option(
      "--topology", arguments->backend.topology,
      "Plan for another machine: an hwloc XML file, or a description such as 'pack:2 [numa] core:8 pu:2'");
  command.add_flag("--json", arguments->json, "Print one JSON object");
  command.callback([arguments] {
    const Backend backend(arguments->backend);
    (arguments->json ? print_info_json : print_info_text)(backend.info(), CudaStatus(backend));
  });
}

}  // namespace hostmoe::cli
