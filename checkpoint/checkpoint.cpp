#include "hostmoe/checkpoint.hpp"

#include <utility>

#include "checkpoint/gguf_experts.hpp"
#include "checkpoint/gguf_parts.hpp"
#include "hostmoe/error.hpp"

namespace hostmoe {

struct __attribute__((visibility("hidden"))) Checkpoint::State {
  explicit State(const std::filesystem::path& given) : path(given), model(given) {}

  std::filesystem::path path;
  checkpoint::GgufParts model;
};

Checkpoint::Checkpoint(std::shared_ptr<const State> state) : state_(std::move(state)) {}

Checkpoint Checkpoint::open(const std::filesystem::path& path) { return Checkpoint(std::make_shared<State>(path)); }

const Checkpoint::State& Checkpoint::state() const {
  if (!state_) throw Error("this Checkpoint has been moved from");
  return *state_;
}

std::vector<std::filesystem::path> Checkpoint::files() const {
  std::vector<std::filesystem::path> paths;
  for (const io::InputFile& file : state().model.files) paths.push_back(file.path());
  return paths;
}

std::vector<int> Checkpoint::layers() const { return checkpoint::expert_layers(state().model.header); }

std::optional<int> Checkpoint::top_k() const { return checkpoint::experts_per_token(state().model.header); }

// A mapping for each layer, so that its source pages leave the resident set as soon as it has been packed.
Experts Checkpoint::experts(int layer, const std::optional<Activation>& activation) const {
  std::vector<checkpoint::MappedPart> parts;
  for (const io::InputFile& file : state().model.files) parts.push_back({file.path().filename(), file.map()});
  try {
    return checkpoint::describe_experts(state_->model.header, std::move(parts), layer, activation);
  } catch (const Error& error) {
    throw Error(state_->path.string() + ": " + error.what());
  }
}

}  // namespace hostmoe
