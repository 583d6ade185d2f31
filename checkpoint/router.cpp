#include "checkpoint/router.hpp"

#include <algorithm>
#include <array>

#include "base/limits.hpp"
#include "checkpoint/stored_matrix.hpp"

namespace hostmoe::checkpoint {
namespace {

constexpr std::array<std::string_view, 8> kModules = {
    "ffn_gate_inp", "gate", "router", "gate.wg", "router.layer", "router.gate", "router.proj", "router.classifier"};
constexpr std::array<std::string_view, 5> kScoreBiases = {"exp_probs_b", "exp_probs_b.bias", "e_score_correction_bias",
                                                          "expert_bias", "router_bias"};

bool ends_with_words(std::string_view name, std::string_view words) {
  return name.ends_with(words) && (name.size() == words.size() || name[name.size() - words.size() - 1] == '.');
}

std::optional<ScaleType> float_type(std::string_view type) {
  if (type == "F32") return ScaleType::f32;
  if (type == "F16") return ScaleType::f16;
  return type == "BF16" ? std::optional(ScaleType::bf16) : std::nullopt;
}

// Only floats and GGUF's own blocks say all that is needed without further tensors.
bool can_be_weights(const RouterTensor& tensor, const Experts& experts) {
  const std::optional<Format> format = find_format(tensor.type);
  return tensor.part == RouterPart::weights && format && kernels::format_info(*format).narrow_blocks == nullptr &&
         tensor.shape.size() == 2 && tensor.shape[0] >= experts.count && tensor.shape[0] <= kMaxExperts &&
         tensor.shape[1] == experts.hidden_size;
}

std::vector<float> read_values(std::span<const RouterTensor> tensors, RouterPart part, int count,
                               LayerStorage& storage) {
  for (const RouterTensor& tensor : tensors) {
    const std::optional<ScaleType> type = float_type(tensor.type);
    if (tensor.part != part || !type || tensor.shape.empty() || tensor.shape.back() != count) continue;
    const auto bytes = storage.bytes(tensor.file, tensor.offset, std::size_t{1} * count * scale_bytes(*type));
    return kernels::read_scales(storage.read(bytes), *type);
  }
  return {};
}

}  // namespace

std::optional<RouterPart> router_part_of(std::string_view role) {
  const auto ends_with_any = [](std::string_view name, const auto& choices) {
    return std::ranges::any_of(choices, [&](std::string_view words) { return ends_with_words(name, words); });
  };
  if (role.find("attention") != std::string_view::npos || role.find("attn") != std::string_view::npos)
    return std::nullopt;
  if (ends_with_any(role, kScoreBiases)) return RouterPart::score_bias;
  if (!ends_with_any(role.substr(0, role.rfind('.')), kModules)) return std::nullopt;
  if (role.ends_with(".weight")) return RouterPart::weights;
  return role.ends_with(".bias") ? std::optional(RouterPart::bias) : std::nullopt;
}

// The router has a storage of its own, so that no file without experts can make the layer fail its checks.
Router describe_router(std::span<const RouterTensor> tensors, const Experts& experts, int layer) {
  const auto found = std::ranges::find_if(tensors, [&](const auto& each) { return can_be_weights(each, experts); });
  if (found == tensors.end()) return {};
  try {
    const int count = static_cast<int>(found->shape[0]);
    const auto storage = std::make_shared<LayerStorage>(layer);
    StoredMatrix matrix{{kernels::block_encoding(find_format(found->type).value()), {count}, experts.hidden_size}};
    const std::size_t row_size = matrix.encoding.blocks->row_bytes(matrix.columns);
    matrix.codes = {storage->bytes(found->file, found->offset, row_size * count), row_size, 1};
    matrix.bias = read_values(tensors, RouterPart::bias, count, *storage);
    const std::span score_bias = storage->keep(read_values(tensors, RouterPart::score_bias, count, *storage));
    return {count, make_projection({matrix}, {count}, storage), score_bias};
  } catch (const Error&) {
    return {};
  }
}

}  // namespace hostmoe::checkpoint
