// What a checkpoint's container must tell. Errors name a file only if it is not the one that was opened.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "checkpoint/backbone.hpp"
#include "checkpoint/families.hpp"
#include "checkpoint/layer_storage.hpp"
#include "checkpoint/router.hpp"

namespace hostmoe::checkpoint {

// Each may take a mapping, of which Linux allows a process 65,530. Some uploads have a file for each tensor.
inline constexpr int kMaxFiles = 16384;

// Real models have about a hundred. Describing each may go through all the tensors.
inline constexpr std::size_t kMaxLayers = 1024;

// Each is 0 if the file has none, and NaN if it should have one that is missing or malformed.
struct ActivationSettings {
  double swiglu_limit = 0;
  double swiglu_alpha = 0;
  double situ_limit = 0;
  double situ_alpha = 0;
};

// How much of a model is there.
enum class Presence { whole, headers, settings };

class Model {
 public:
  Model() = default;
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;
  virtual ~Model() = default;

  [[nodiscard]] virtual std::vector<std::filesystem::path> files() const = 0;
  [[nodiscard]] virtual std::vector<int> layers() const = 0;
  [[nodiscard]] virtual std::optional<int> top_k() const = 0;

  // Its layer_bytes are those of the given layer.
  [[nodiscard]] virtual sources::ModelSize size(int /*layer*/) const { return {static_cast<int>(layers().size())}; }

  [[nodiscard]] virtual Backbone backbone() const = 0;
  [[nodiscard]] virtual Presence presence() const = 0;

  // Null for an unknown architecture.
  [[nodiscard]] virtual const Family* family() const = 0;

  // Throws Error if it cannot be told.
  [[nodiscard]] virtual Activation activation(int layer) const = 0;

  // What the file's own settings say of the activation, whatever the architecture.
  [[nodiscard]] virtual ActivationSettings activation_settings(int layer) const = 0;

  // The sizes and projections of one of layers(). Whatever could change the output is either applied or refused.
  [[nodiscard]] virtual Experts weights(int layer, const std::shared_ptr<LayerStorage>& storage) const = 0;

  [[nodiscard]] virtual std::vector<RouterTensor> router_tensors(int layer) const = 0;
};

// See Checkpoint::experts.
Experts describe_experts(const Model& model, int layer, const std::optional<Activation>& activation,
                         LiveLayers& live_layers);

// See Checkpoint::tensors. Describing a layer goes through all of its experts, so this does it once for each layer. Any
// thread may use it.
class TensorIndex {
 public:
  std::vector<StoredTensor> copy_tensors(const Model& model, int layer, int expert);

 private:
  struct Described {
    int experts;
    std::shared_ptr<const LayerStorage> storage;
  };

  std::mutex mutex_;
  std::map<int, Described> layers_;
};

}  // namespace hostmoe::checkpoint
