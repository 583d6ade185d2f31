#include "checkpoint/hub/backbone.hpp"

#include "checkpoint/hub/tensors.hpp"

namespace hostmoe::checkpoint {
namespace {

// These methods round every matrix but the embedding and the output's. The others mostly round the experts alone.
double bytes_for_a_backbone_weight(const Quantization& quantization, double float_bytes) {
  if (quantization.method == "fp8") return 1;
  const bool has_integers = quantization.method == "gptq" || quantization.method == "awq";
  return has_integers && quantization.bits > 0 ? quantization.bits / 8.0 : float_bytes;
}

void estimate_bytes(Backbone& backbone, const HubFiles& files, const Dimensions& dimensions) {
  const double matrix_bytes = dimensions.embedding_weights * dimensions.float_bytes;
  backbone.embedding_bytes = dimensions.ties_embedding ? 0 : matrix_bytes;
  backbone.bytes = matrix_bytes + (dimensions.backbone_weights - dimensions.embedding_weights) *
                                      bytes_for_a_backbone_weight(files.config.quantization, dimensions.float_bytes);
}

void count_bytes(Backbone& backbone, const HubFiles& files, const Dimensions& dimensions) {
  for (const OtherTensor& tensor : files.others) {
    std::string_view role = tensor.name;
    const std::optional<int> layer = take_layer(role);
    if ((layer && backbone.drafts(*layer)) || role.starts_with("mtp")) continue;
    if (dimensions.ties_embedding && role == "lm_head.weight") continue;
    const bool is_embedding = !layer && !dimensions.ties_embedding &&
                              (role.starts_with("embed") || role.find("_embeddings.") != std::string_view::npos);
    (is_table(tensor.name) ? backbone.table_bytes
     : is_embedding        ? backbone.embedding_bytes
                           : backbone.bytes) += static_cast<double>(tensor.bytes);
  }
}

}  // namespace

Backbone hub_backbone(const HubFiles& files, const Dimensions& dimensions) {
  Backbone backbone{.weights = dimensions.backbone_weights,
                    .context = dimensions.context,
                    .longest_context = dimensions.longest_context};
  if (dimensions.has_draft_layers && dimensions.layers > 0) backbone.first_draft_layer = dimensions.layers;
  (files.presence == Presence::settings ? estimate_bytes : count_bytes)(backbone, files, dimensions);
  return backbone;
}

}  // namespace hostmoe::checkpoint
