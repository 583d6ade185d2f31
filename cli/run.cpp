#include <fmt/ranges.h>

#include <climits>
#include <filesystem>

#include "base/errors.hpp"
#include "cli/commands.hpp"
#include "io/safetensors.hpp"

namespace hostmoe::cli {
namespace {

struct RunArguments {
  std::string checkpoint;
  int layer = 0;
  std::optional<Activation> activation;
  std::string input;
  std::string output;
  BackendOptions backend;
  LayerOptions options;
};

using TypeNames = std::map<std::string, DType>;

// A matrix from the input file, copied so that it is aligned.
struct Matrix {
  Matrix(const io::SafetensorsFile& file, const std::string& name, const TypeNames& types) {
    const io::Tensor& tensor = file.tensor(name);
    const auto found = types.find(tensor.dtype);
    if (found == types.end()) {
      std::vector<std::string> allowed;
      for (const auto& entry : types) allowed.push_back(entry.first);
      file.fail(fmt::format("tensor '{}' is {}; it must be {}", name, io::printable(tensor.dtype),
                            fmt::join(allowed, " or ")));
    }
    if (tensor.shape.size() != 2 || tensor.shape[1] > INT_MAX) {
      file.fail(fmt::format("tensor '{}' has shape [{}]; it must be a matrix with a row for each token", name,
                            fmt::join(tensor.shape, ", ")));
    }
    type = found->second;
    rows = tensor.shape[0];
    columns = static_cast<int>(tensor.shape[1]);
    bytes.assign(tensor.data.begin(), tensor.data.end());
  }

  [[nodiscard]] Input input() const { return {bytes.data(), type}; }

  DType type;
  std::int64_t rows;
  int columns;
  std::vector<std::byte> bytes;
};

void refuse_to_overwrite(const std::string& output, const std::string& source) {
  std::error_code ignored;
  if (std::filesystem::equivalent(output, source, ignored))
    throw invalid_argument("{}: the output would overwrite a file that the command reads", output);
}

void run(const RunArguments& arguments) {
  const Checkpoint checkpoint = Checkpoint::open(arguments.checkpoint);
  for (const std::filesystem::path& file : checkpoint.files()) refuse_to_overwrite(arguments.output, file);
  refuse_to_overwrite(arguments.output, arguments.input);
  const Experts experts = checkpoint.experts(arguments.layer, arguments.activation);

  const TypeNames floats = {{"F32", DType::f32}, {"BF16", DType::bf16}, {"F16", DType::f16}};
  const io::SafetensorsFile file(arguments.input);
  const Matrix states(file, "hidden_states", floats);
  const Matrix ids(file, "expert_ids", {{"I32", DType::i32}, {"I64", DType::i64}});
  const Matrix weights(file, "router_weights", floats);
  if (states.columns != experts.hidden_size) {
    file.fail(fmt::format("hidden_states has {} columns, but the layer's hidden size is {}", states.columns,
                          experts.hidden_size));
  }
  if (ids.rows != states.rows) {
    file.fail(fmt::format("expert_ids has {} rows, but hidden_states has {}", ids.rows, states.rows));
  }
  if (weights.rows != ids.rows || weights.columns != ids.columns) {
    file.fail(fmt::format("router_weights is [{}, {}], but expert_ids is [{}, {}]", weights.rows, weights.columns,
                          ids.rows, ids.columns));
  }

  std::vector<float> output(states.rows * states.columns);
  Backend backend(arguments.backend);
  const Layer layer = backend.load(experts, arguments.options);
  try {
    layer.forward({.tokens = states.rows,
                   .top_k = ids.columns,
                   .hidden_states = states.input(),
                   .expert_ids = ids.input(),
                   .router_weights = weights.input(),
                   .output = output.data()});
  } catch (const Error& error) {
    file.fail(error.what());
  }
  io::write_safetensors(arguments.output, "output",
                        {"F32", {states.rows, states.columns}, std::as_bytes(std::span(output))});
}

}  // namespace

void add_run_command(CLI::App& app) {
  const auto arguments = std::make_shared<RunArguments>();
  CLI::App& command = *app.add_subcommand("run", "Replay one call of a layer from a safetensors file");
  command.add_option("checkpoint", arguments->checkpoint, kCheckpointHelp)->required();
  command.add_option("--layer", arguments->layer, "The layer's number")->required();
  command
      .add_option("--input", arguments->input, "Holds hidden_states [T,H], expert_ids [T,k] and router_weights [T,k]")
      ->required();
  command.add_option("--output", arguments->output, "Gets output [T,H] in F32")->required();
  add_activation_options(command, arguments->activation);
  add_backend_options(command, arguments->backend);
  add_layer_options(command, arguments->options);
  add_leave_out_option(command, arguments->options);
  command.callback([arguments] {
    fill_in_layer_options(arguments->options);
    arguments->options.model_layers = 1;
    run(*arguments);
  });
}

}  // namespace hostmoe::cli
