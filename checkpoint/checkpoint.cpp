#include "hostmoe/checkpoint.hpp"

#include <utility>

#include "checkpoint/gguf_experts.hpp"
#include "hostmoe/error.hpp"
#include "io/file.hpp"

namespace hostmoe {

struct __attribute__((visibility("hidden"))) Checkpoint::State {
  explicit State(const std::filesystem::path& path) : file(path) {
    const io::Mapping mapping = file.map();
    try {
      header = checkpoint::parse_gguf(mapping.bytes);
    } catch (const Error& error) {
      file.fail(error.what());
    }
  }

  io::InputFile file;
  checkpoint::GgufHeader header;
};

Checkpoint::Checkpoint(std::shared_ptr<const State> state) : state_(std::move(state)) {}

Checkpoint Checkpoint::open(const std::filesystem::path& path) { return Checkpoint(std::make_shared<State>(path)); }

const Checkpoint::State& Checkpoint::state() const {
  if (!state_) throw Error("this Checkpoint has been moved from");
  return *state_;
}

std::vector<int> Checkpoint::layers() const { return checkpoint::expert_layers(state().header); }

std::optional<int> Checkpoint::top_k() const { return checkpoint::experts_per_token(state().header); }

// A mapping for each layer, so that its source pages leave the resident set as soon as it has been packed.
Experts Checkpoint::experts(int layer) const {
  io::Mapping mapping = state().file.map();
  try {
    Experts experts = checkpoint::describe_experts(state_->header, mapping.bytes, layer);
    experts.owner = std::move(mapping.owner);
    return experts;
  } catch (const Error& error) {
    state_->file.fail(error.what());
  }
}

}  // namespace hostmoe
