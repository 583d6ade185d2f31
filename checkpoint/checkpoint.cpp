#include "hostmoe/checkpoint.hpp"

#include <algorithm>
#include <utility>

#include "base/errors.hpp"
#include "checkpoint/gguf/gguf_model.hpp"
#include "checkpoint/hub/hub_model.hpp"

namespace hostmoe {

struct __attribute__((visibility("hidden"))) Checkpoint::State {
  explicit State(const std::filesystem::path& given) : path(given) {
    if (const auto folder = checkpoint::hub_folder_of(given)) {
      path = *folder;
      model =
          checkpoint::hub_model(checkpoint::open_hub_files(*folder, given != *folder ? given.filename().string() : ""));
      const auto is_given = [&](const std::filesystem::path& file) { return file.filename() == given.filename(); };
      if (given != *folder && given.extension() == ".safetensors" && std::ranges::none_of(model->files(), is_given)) {
        io::fail(given, "it is not model.safetensors, nor a shard in the folder's index");
      }
    } else {
      model = checkpoint::gguf_model(checkpoint::open_gguf_parts(given));
    }
    if (const std::size_t count = model->layers().size(); count > checkpoint::kMaxLayers) {
      io::fail(path, fmt::format("it has {} layers with experts; the limit is {}", count, checkpoint::kMaxLayers),
               ErrorKind::unsupported);
    }
  }

  std::filesystem::path path;
  std::unique_ptr<checkpoint::Model> model;
  mutable checkpoint::TensorIndex tensors;
  mutable checkpoint::LiveLayers live_layers;
};

Checkpoint::Checkpoint(std::shared_ptr<const State> state) : state_(std::move(state)) {}

Checkpoint Checkpoint::open(const std::filesystem::path& path) { return Checkpoint(std::make_shared<State>(path)); }

const Checkpoint::State& Checkpoint::state() const {
  if (!state_) throw invalid_argument("this Checkpoint has been moved from");
  return *state_;
}

std::vector<std::filesystem::path> Checkpoint::files() const { return state().model->files(); }

std::vector<int> Checkpoint::layers() const { return state().model->layers(); }

std::optional<int> Checkpoint::top_k() const { return state().model->top_k(); }

Experts Checkpoint::experts(int layer, const std::optional<Activation>& activation) const {
  Experts experts = naming_errors(state().path, [&] {
    return checkpoint::describe_experts(*state_->model, layer, activation, state_->live_layers);
  });
  experts.name = fmt::format("{}, layer {}", state_->path.string(), layer);
  return experts;
}

std::vector<StoredTensor> Checkpoint::tensors(int layer, int expert) const {
  return naming_errors(state().path, [&] { return state_->tensors.copy_tensors(*state_->model, layer, expert); });
}

}  // namespace hostmoe
