#include "hostmoe/checkpoint.hpp"

#include <utility>

#include "base/errors.hpp"
#include "checkpoint/open_model.hpp"

namespace hostmoe {

struct __attribute__((visibility("hidden"))) Checkpoint::State : checkpoint::OpenModel {
  using OpenModel::OpenModel;

  mutable checkpoint::TensorIndex tensors;
};

Checkpoint::Checkpoint(std::shared_ptr<const State> state) : state_(std::move(state)) {}

Checkpoint Checkpoint::open(const std::filesystem::path& path) {
  return Checkpoint(std::make_shared<State>(path, checkpoint::Download::finished));
}

const Checkpoint::State& Checkpoint::state() const {
  if (!state_) throw invalid_argument("this Checkpoint has been moved from");
  return *state_;
}

std::vector<std::filesystem::path> Checkpoint::files() const { return state().model->files(); }

std::vector<int> Checkpoint::layers() const { return state().model->layers(); }

std::optional<int> Checkpoint::top_k() const { return state().model->top_k(); }

Experts Checkpoint::experts(int layer, const std::optional<Activation>& activation) const {
  return state().experts(layer, activation);
}

std::vector<StoredTensor> Checkpoint::tensors(int layer, int expert) const {
  return naming_errors(state().path, [&] { return state_->tensors.copy_tensors(*state_->model, layer, expert); });
}

}  // namespace hostmoe
