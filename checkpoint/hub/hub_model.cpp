#include "checkpoint/hub/hub_model.hpp"

#include <cmath>

#include "base/errors.hpp"
#include "checkpoint/hub/backbone.hpp"
#include "checkpoint/hub/matrix.hpp"
#include "checkpoint/hub/stated_experts.hpp"
#include "checkpoint/stored_matrix.hpp"

namespace hostmoe::checkpoint {
namespace {

class LayerReader {
 public:
  LayerReader(const HubFiles& files, int layer, const std::shared_ptr<LayerStorage>& storage)
      : config_(files.config),
        stated_experts_(config_.experts_in(layer)),
        storage_(storage),
        tensors_(files, layer, *storage),
        transposed_(is_transposed()) {}

  Experts read() {
    const std::vector<StoredMatrix> down = matrices(Kind::down);
    Experts experts{tensors_.experts(), down[0].rows.count, down[0].columns};
    check_against_config(experts);
    const int rows = experts.intermediate_size;
    if (tensors_.has(Kind::gate_up)) {
      const std::vector<StoredMatrix> merged = first_matrices(Kind::gate_up, 2 * rows, experts.hidden_size);
      const bool interleaved =
          !config_.says_rows_are_halves &&
          rows_alternate(config_.family, codes(Kind::gate_up).tensor->name, !merged[0].bias.empty());
      if (merged[0].encoding.is_awq && (interleaved || rows % kernels::kAwqRows != 0))
        codes(Kind::gate_up).refuse("its words hold rows of both gate and up, which is not supported");
      experts.gate = make_projection(merged, RowSelection::half(0, 2 * rows, interleaved), storage_);
      experts.up = make_projection(merged, RowSelection::half(1, 2 * rows, interleaved), storage_);
    } else {
      check_halves_are_separate();
      if (tensors_.has(Kind::gate))
        experts.gate = make_projection(first_matrices(Kind::gate, rows, experts.hidden_size), {rows}, storage_);
      experts.up = make_projection(first_matrices(Kind::up, rows, experts.hidden_size), {rows}, storage_);
    }
    experts.down = make_projection(down, {experts.hidden_size}, storage_);
    tensors_.refuse_unused();
    experts.router_has_further_ids = config_.has_zero_experts;
    experts.router_weight_on_input = config_.asks_for_weight_on_input;
    return experts;
  }

 private:
  ExpertTensor codes(Kind kind, int expert = 0) { return codes_of(tensors_, kind, expert); }

  // Merged stacks come as [2I, H] with [H, I], or as [H, 2I] with [I, H], and 4-bit codes halve the inputs. No
  // sizes fit both.
  bool is_transposed() {
    if (!tensors_.is_stacked() || !tensors_.has(Kind::gate_up)) return false;
    const std::vector<std::int64_t> first = codes(Kind::gate_up).shape;
    const std::vector<std::int64_t> down = codes(Kind::down).shape;
    const auto fits = [&](int codes_in_element) {
      return codes_in_element * first[0] == down[1] && first[1] == 2 * codes_in_element * down[0];
    };
    return first.size() == 2 && down.size() == 2 && (fits(1) || fits(2));
  }

  // GPTQModel cuts an interleaved matrix in the middle, and names the halves gate and up all the same.
  void check_halves_are_separate() {
    if (config_.family != nullptr && config_.family->alternating == "gate_up_proj" &&
        config_.quantization.method != "compressed-tensors") {
      codes(Kind::up).refuse("this architecture alternates gate and up rows, and tools differ in how they split them");
    }
  }

  std::vector<StoredMatrix> matrices(Kind kind) {
    std::vector<StoredMatrix> all;
    for (int expert = 0; expert < tensors_.experts(); ++expert) {
      all.push_back(read_matrix(tensors_, kind, expert, transposed_, config_.quantization));
      if (!all.back().agrees_with(all.front()))
        codes(kind, expert).fail("its encoding, shape or bias differs from that of expert 0");
    }
    return all;
  }

  std::vector<StoredMatrix> first_matrices(Kind kind, int rows, int columns) {
    std::vector<StoredMatrix> all = matrices(kind);
    if (all[0].rows.count != rows || all[0].columns != columns) {
      codes(kind).fail(fmt::format("it has {} outputs and {} inputs, but {} implies {} and {}", all[0].rows.count,
                                   all[0].columns, codes(Kind::down).label(), rows, columns));
    }
    return all;
  }

  void check_against_config(const Experts& experts) {
    if (stated_experts_.value_or(experts.count) != experts.count) {
      codes(Kind::down)
          .fail(fmt::format("its layer has tensors for {} experts, but {} says {}", experts.count, config_.file,
                            *stated_experts_));
    }
    if (config_.hidden_size.value_or(experts.hidden_size) != experts.hidden_size) {
      codes(Kind::down)
          .fail(fmt::format("it has {} outputs, but {} says {}", experts.hidden_size, config_.file,
                            *config_.hidden_size));
    }
  }

  const HubConfig& config_;
  std::optional<int> stated_experts_;
  const std::shared_ptr<LayerStorage>& storage_;
  HubTensors tensors_;
  bool transposed_;
};

class HubModel final : public Model {
 public:
  explicit HubModel(HubFiles files) : files_(std::move(files)) {}

  [[nodiscard]] Presence presence() const override { return files_.presence; }

  [[nodiscard]] Backbone backbone() const override { return hub_backbone(files_, dimensions()); }

  [[nodiscard]] std::vector<std::filesystem::path> files() const override { return files_.paths; }

  [[nodiscard]] std::vector<int> layers() const override {
    if (files_.presence == Presence::settings) return dimensions().expert_layers;
    std::vector<int> layers;
    for (const auto& entry : files_.layers) layers.push_back(entry.first);
    return layers;
  }

  [[nodiscard]] std::optional<int> top_k() const override { return files_.config.top_k; }
  [[nodiscard]] const Family* family() const override { return files_.config.family; }
  [[nodiscard]] Activation activation(int layer) const override { return files_.config.activation(layer); }

  [[nodiscard]] ActivationSettings activation_settings(int layer) const override {
    const HubConfig& config = files_.config;
    const Family* known = config.family;
    const double if_no_caps =
        config.function == "situ" || (known != nullptr && known->activation == ActivationKind::situ) ? NAN : 0;
    return {.swiglu_limit = config.limit_of(layer).value_or(known != nullptr ? known->hub_limit : 0),
            .swiglu_alpha = config.alpha.value_or(0),
            .situ_limit = config.situ_up_cap.value_or(if_no_caps),
            .situ_alpha = config.situ_gate_cap.value_or(if_no_caps)};
  }

  [[nodiscard]] Experts weights(int layer, const std::shared_ptr<LayerStorage>& storage) const override {
    if (const std::string_view key = files_.config.quantization.rotation_key; !key.empty()) {
      throw unsupported("{} in {} says that the weights expect rotated inputs, which is not supported", key,
                        files_.config.file);
    }
    if (files_.presence == Presence::settings) return stated_experts(files_, dimensions(), layer, storage);
    return LayerReader(files_, layer, storage).read();
  }

  [[nodiscard]] std::vector<RouterTensor> router_tensors(int layer) const override {
    const auto found = files_.routers.find(layer);
    return found != files_.routers.end() ? found->second : std::vector<RouterTensor>();
  }

 private:
  // A load needs none of these settings, so they are read only when they are asked for, and cannot make it fail.
  [[nodiscard]] const Dimensions& dimensions() const {
    const std::lock_guard lock(mutex_);
    if (!dimensions_) dimensions_ = read_dimensions(files_);
    return *dimensions_;
  }

  HubFiles files_;
  mutable std::mutex mutex_;
  mutable std::optional<Dimensions> dimensions_;
};

}  // namespace

std::unique_ptr<Model> hub_model(HubFiles files) { return std::make_unique<HubModel>(std::move(files)); }

}  // namespace hostmoe::checkpoint
