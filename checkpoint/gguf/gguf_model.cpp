#include "checkpoint/gguf/gguf_model.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cmath>
#include <limits>

#include "base/errors.hpp"
#include "checkpoint/gguf/backbone.hpp"
#include "checkpoint/gguf/tensors.hpp"
#include "checkpoint/stored_matrix.hpp"

namespace hostmoe::checkpoint {
namespace {

// `halves` is 2 for a merged tensor.
std::vector<StoredMatrix> first_matrices(Stack stack, const Stack& down, int halves) {
  const auto shape = [](const Stack& of) {
    return std::array{of.matrices[0].columns, of.matrices[0].rows.count, static_cast<int>(of.matrices.size())};
  };
  const std::array implied = {shape(down)[1], halves * shape(down)[0], shape(down)[2]};
  if (shape(stack) != implied) {
    throw bad_file("tensor '{}' has shape [{}], but '{}' implies [{}]", stack.name, fmt::join(shape(stack), ", "),
                   down.name, fmt::join(implied, ", "));
  }
  return std::move(stack.matrices);
}

class GgufModel final : public Model {
 public:
  explicit GgufModel(GgufParts parts)
      : parts_(std::move(parts)), header_(parts_.header), architecture_(header_.architecture()) {}

  [[nodiscard]] std::vector<std::filesystem::path> files() const override {
    std::vector<std::filesystem::path> paths;
    for (const ModelFile& part : parts_.files) paths.push_back(part.path);
    return paths;
  }

  [[nodiscard]] std::vector<int> layers() const override {
    std::set<int> layers;
    for (const auto& entry : header_.tensors) {
      if (const std::optional<int> layer = gguf_expert_layer(entry.first)) layers.insert(*layer);
    }
    return {layers.begin(), layers.end()};
  }

  [[nodiscard]] std::optional<int> top_k() const override {
    const double count = header_.number(architecture_ + ".expert_used_count").value_or(0);
    return count >= 1 && count <= INT_MAX ? std::optional(static_cast<int>(count)) : std::nullopt;
  }

  [[nodiscard]] sources::ModelSize size(int layer) const override {
    sources::ModelSize size = Model::size(layer);
    for (const auto& [name, tensor] : header_.tensors) {
      const std::optional<int> its_layer = name.ends_with(".weight") ? gguf_expert_layer(name) : std::nullopt;
      const std::optional<Format> format = its_layer ? format_of_type(tensor.type) : std::nullopt;
      if (!format) continue;
      const double bytes = bytes_in(tensor);
      size.bytes[*format] += bytes;
      if (its_layer == layer) size.layer_bytes += bytes;
    }
    return size;
  }

  [[nodiscard]] Backbone backbone() const override { return gguf_backbone(header_); }

  [[nodiscard]] Presence presence() const override {
    return std::ranges::any_of(parts_.files, &ModelFile::is_cut) ? Presence::headers : Presence::whole;
  }

  [[nodiscard]] const Family* family() const override { return find_family(&Family::gguf, architecture_); }

  [[nodiscard]] Activation activation(int layer) const override {
    const Family* known = family();
    check_family(known, kArchitectureKey, architecture_);
    const std::string key = architecture_ + ".swiglu_clamp_exp";
    if (known->limit == Limit::always && !header_.numbers.contains(key))
      throw unsupported("{} is missing, so the experts' activation must be stated", key);
    const float limit = limit_under(key, layer);
    if ((limit != 0 && known->limit == Limit::never) || limit_under(architecture_ + ".swiglu_clamp", layer) != 0) {
      throw unsupported("the metadata asks for a clamped activation, which '{}' is not known to have: state it",
                        architecture_);
    }
    if (known->activation == ActivationKind::situ)
      return {ActivationKind::situ, constant("activation.situ_linear_beta", layer),
              constant("activation.situ_beta", layer)};
    return {known->activation, limit};
  }

  [[nodiscard]] ActivationSettings activation_settings(int layer) const override {
    const auto setting = [&](const char* name, bool is_needed = false) -> double {
      const auto found = header_.numbers.find(architecture_ + name);
      if (found == header_.numbers.end()) return is_needed ? NAN : 0;
      const std::size_t index = found->second.size() == 1 ? 0 : layer;
      return index < found->second.size() ? found->second[index] : NAN;
    };
    const Family* known = family();
    const bool is_situ = known != nullptr && known->activation == ActivationKind::situ;
    const double limit = setting(".swiglu_clamp_exp", known != nullptr && known->limit == Limit::always);
    return {.swiglu_limit = limit != 0 ? limit : setting(".swiglu_clamp"),
            .situ_limit = setting(".activation.situ_linear_beta", is_situ),
            .situ_alpha = setting(".activation.situ_beta", is_situ)};
  }

  [[nodiscard]] Experts weights(int layer, const std::shared_ptr<LayerStorage>& storage) const override {
    if (header_.numbers.contains("prism.hadamard.version"))
      throw unsupported("prism.hadamard.version says that the weights expect rotated inputs, which is not supported");
    GgufTensors tensors(parts_, layer, *storage);
    Stack down = tensors.stack("down");
    const bool has_router_scales = tensors.apply_router_scales(down);
    Experts experts{static_cast<int>(down.matrices.size()), down.matrices[0].rows.count, down.matrices[0].columns};
    experts.includes_router_scales = has_router_scales || (family() != nullptr && family()->router_has_scales &&
                                                           !down.matrices[0].product_scales.empty());
    const int rows = experts.intermediate_size;
    if (tensors.has_stack("gate_up")) {
      const Stack stack = tensors.stack("gate_up");
      const std::vector<StoredMatrix> merged = first_matrices(stack, down, 2);
      const bool alternate = rows_alternate(family(), stack.name, !merged[0].bias.empty());
      experts.gate = make_projection(merged, RowSelection::half(0, 2 * rows, alternate), storage);
      experts.up = make_projection(merged, RowSelection::half(1, 2 * rows, alternate), storage);
    } else {
      if (tensors.has_stack("gate"))
        experts.gate = make_projection(first_matrices(tensors.stack("gate"), down, 1), {rows}, storage);
      experts.up = make_projection(first_matrices(tensors.stack("up"), down, 1), {rows}, storage);
    }
    experts.down = make_projection(down.matrices, {experts.hidden_size}, storage);
    tensors.refuse_unused();
    // Only the metadata shows that the last of separate experts are missing.
    if (const double stated = header_.number(architecture_ + ".expert_count").value_or(experts.count);
        stated > experts.count && down.name.find("_exps") == std::string::npos) {
      throw bad_file("layer {} has tensors for {} of its {} experts", layer, experts.count, stated);
    }
    const auto router = header_.tensors.find(fmt::format("blk.{}.ffn_gate_inp.weight", layer));
    experts.router_has_further_ids = router != header_.tensors.end() && router->second.shape.size() == 2 &&
                                     router->second.shape[1] > static_cast<std::uint64_t>(experts.count);
    return experts;
  }

  [[nodiscard]] std::vector<RouterTensor> router_tensors(int layer) const override {
    const std::string prefix = fmt::format("blk.{}.", layer);
    std::vector<RouterTensor> found;
    for (auto entry = header_.tensors.lower_bound(prefix);
         entry != header_.tensors.end() && entry->first.starts_with(prefix); ++entry) {
      const GgufTensor& tensor = entry->second;
      if (const std::optional<RouterPart> part = router_part_of(std::string_view(entry->first).substr(prefix.size()))) {
        found.push_back({*part,
                         ggml_type_name(tensor.type),
                         {tensor.shape.rbegin(), tensor.shape.rend()},
                         parts_.files[tensor.part],
                         tensor.offset});
      }
    }
    return found;
  }

 private:
  [[nodiscard]] float constant(std::string_view name, int layer) const {
    const std::string key = fmt::format("{}.{}", architecture_, name);
    if (!header_.numbers.contains(key))
      throw unsupported("{} is missing, so the experts' activation must be stated", key);
    return limit_under(key, layer);
  }

  // One value for all layers, or one for each. 0 is none.
  [[nodiscard]] float limit_under(const std::string& key, int layer) const {
    const auto found = header_.numbers.find(key);
    if (found == header_.numbers.end()) return 0;
    const std::vector<double>& limits = found->second;
    const std::size_t index = limits.size() == 1 ? 0 : layer;
    if (index >= limits.size() || !(limits[index] >= 0 && limits[index] <= std::numeric_limits<float>::max()))
      throw bad_file("{} has no usable limit for layer {}", key, layer);
    return static_cast<float>(limits[index]);
  }

  GgufParts parts_;
  const GgufHeader& header_;
  std::string architecture_;
};

}  // namespace

std::unique_ptr<Model> gguf_model(GgufParts parts) { return std::make_unique<GgufModel>(std::move(parts)); }

}  // namespace hostmoe::checkpoint
