#include "checkpoint/hub/tensors.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <utility>

#include "base/errors.hpp"
#include "base/limits.hpp"

namespace hostmoe::checkpoint {
namespace {

// Other prefixes are other stacks of layers, such as a vision tower or a head that drafts tokens.
constexpr std::array<std::string_view, 6> kLanguageModelWords = {"model.", "language_model.", "backbone.",
                                                                 "llm.",   "thinker.",        "decoder."};

// Messages use the first name of each kind.
constexpr std::array<std::pair<std::string_view, Kind>, 14> kProjections = {{{"gate_up_proj", Kind::gate_up},
                                                                             {"input_linear", Kind::gate_up},
                                                                             {"w13", Kind::gate_up},
                                                                             {"fc1", Kind::gate_up},
                                                                             {"gate_proj", Kind::gate},
                                                                             {"w1", Kind::gate},
                                                                             {"up_proj", Kind::up},
                                                                             {"w3", Kind::up},
                                                                             {"down_proj", Kind::down},
                                                                             {"w2", Kind::down},
                                                                             {"output_linear", Kind::down},
                                                                             {"fc2", Kind::down},
                                                                             {"fc", Kind::gate_up},
                                                                             {"proj", Kind::down}}};

// Granite's, JetMoE's and Step's stacks have no module of their own.
constexpr std::array<std::string_view, 7> kBareStacks = {"block_sparse_moe.input_linear.",
                                                         "block_sparse_moe.output_linear.",
                                                         "mlp.input_linear.",
                                                         "mlp.output_linear.",
                                                         "moe.gate_proj.",
                                                         "moe.up_proj.",
                                                         "moe.down_proj."};

constexpr std::string_view kMlxModule = ".switch_mlp.";

bool take(std::string_view& text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return false;
  text.remove_prefix(prefix.size());
  return true;
}

// Digits and a dot.
std::optional<int> take_index(std::string_view& text) {
  int index = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), index);
  std::string_view rest = text.substr(end - text.data());
  if (error != std::errc() || index < 0 || !take(rest, ".")) return std::nullopt;
  text = rest;
  return index;
}

bool take_experts_module(std::string_view& text) {
  if (text.starts_with("self_attention.")) return false;  // JetMoE's attention has experts too.
  if (std::ranges::any_of(kBareStacks, [&](std::string_view stack) { return text.starts_with(stack); }))
    return take(text, text.substr(0, text.find('.') + 1));
  if (take(text, "experts.")) return true;
  for (const std::string_view module : {std::string_view(".experts."), kMlxModule}) {
    if (const std::size_t at = text.find(module); at != std::string_view::npos)
      return take(text, text.substr(0, at + module.size()));
  }
  return false;
}

std::string_view kind_name(Kind kind) {
  return std::ranges::find(kProjections, kind, &std::pair<std::string_view, Kind>::second)->first;
}

}  // namespace

std::optional<int> take_layer(std::string_view& name) {
  while (std::ranges::any_of(kLanguageModelWords, [&](std::string_view word) { return take(name, word); })) {
  }
  // transformers saves Kimi-K2.5's layers as blocks.
  return take(name, "layers.") || take(name, "blocks.") ? take_index(name) : std::nullopt;
}

std::optional<HubName> parse_hub_name(std::string_view name) {
  const std::optional<int> layer = take_layer(name);
  // Laguna keeps its router's bias among the experts.
  if (!layer || router_part_of(name) == RouterPart::score_bias || !take_experts_module(name)) return std::nullopt;
  const int expert = take_index(name).value_or(TensorUse::kStacked);
  for (const auto& [word, kind] : kProjections) {
    std::string_view rest = name;
    // Only for stacks is it known what such general names stand for.
    if (!take(rest, word) || ((word.starts_with("fc") || word == "proj") && expert != TensorUse::kStacked)) continue;
    if (rest.empty()) return HubName{*layer, expert, kind, "weight"};
    if (take(rest, ".") || take(rest, "_")) return HubName{*layer, expert, kind, rest};
  }
  return HubName{*layer, expert, Kind::unknown, name};
}

std::string ExpertTensor::label() const {
  return fmt::format("tensor '{}' in {}", io::printable(tensor->name), file->path.filename().string());
}

void ExpertTensor::refuse(std::string_view cause) const { throw unsupported("{}: {}", label(), cause); }

void ExpertTensor::fail(std::string_view cause) const { throw bad_file("{}: {}", label(), cause); }

HubTensors::HubTensors(const HubFiles& files, int layer, LayerStorage& storage) : layer_(layer), storage_(storage) {
  for (const HubTensor& tensor : files.layers.at(layer)) {
    const HubName name = parse_hub_name(tensor.name).value();
    ExpertTensor whole{&tensor, &files.shards[tensor.shard], tensor.entry.shape};
    if (tensor.name.find(kMlxModule) != std::string::npos || tensor.entry.dtype == "U32")
      whole.refuse("this is MLX's format, which is not read: use the model's original folder, or a GGUF file of it");
    if (name.kind == Kind::unknown) refuse_unknown_tensor(tensor.name);
    if (name.expert >= kMaxExperts ||
        std::ranges::any_of(whole.shape, [](auto size) { return size < 1 || size > kMaxLayerWidth; })) {
      whole.refuse(
          fmt::format("it is empty, or beyond the limits of {} experts and sizes of {}", kMaxExperts, kMaxLayerWidth));
    }
    try {
      whole.bytes = storage.bytes(*whole.file, tensor.entry.offset, tensor.entry.size);
    } catch (const Error& error) {
      throw Error(error.kind(), fmt::format("{}: {}", whole.label(), error.what()));
    }
    const auto [earlier, is_new] = tensors_.try_emplace({name.kind, name.expert, name.suffix}, Known{whole});
    if (!is_new) whole.fail(fmt::format("{} is for the same thing", earlier->second.whole.label()));
  }
  count_experts();
}

void HubTensors::count_experts() {
  for (const auto& entry : tensors_) experts_ = std::max(experts_, std::get<int>(entry.first) + 1);
  stacked_ = experts_ == 0;
  if (!stacked_) return;
  const auto rank = [](const auto& entry) { return entry.second.whole.shape.size(); };
  const ExpertTensor& weights = std::ranges::max_element(tensors_, {}, rank)->second.whole;
  if (weights.shape.size() < 3 || weights.shape[0] > kMaxExperts) {
    weights.fail(
        fmt::format("shape [{}] is not a stack of at most {} matrices", fmt::join(weights.shape, ", "), kMaxExperts));
  }
  experts_ = static_cast<int>(weights.shape[0]);
}

bool HubTensors::has(Kind kind) const {
  return std::ranges::any_of(tensors_, [kind](const auto& entry) { return std::get<Kind>(entry.first) == kind; });
}

std::optional<ExpertTensor> HubTensors::find(Kind kind, int expert, std::initializer_list<std::string_view> suffixes) {
  for (const std::string_view suffix : suffixes) {
    const auto found = tensors_.find({kind, stacked_ ? TensorUse::kStacked : expert, suffix});
    if (found == tensors_.end()) continue;
    ExpertTensor given = found->second.whole;
    // A stack may have one number for all experts, and the sizes of its matrices.
    const bool shared =
        stacked_ && (suffix.ends_with("_shape")
                         ? given.shape.size() == 1
                         : given.shape.size() < 2 && std::ranges::count(given.shape, 1) == std::ssize(given.shape));
    if (stacked_ && !shared && (given.shape.empty() || given.shape[0] != experts_)) {
      given.fail(fmt::format("its shape is [{}], but there are {} experts", fmt::join(given.shape, ", "), experts_));
    }
    if (!std::exchange(found->second.used, true)) {
      storage_.note({given.tensor->name, given.dtype(), given.shape, given.bytes,
                     shared ? TensorUse::kShared : std::get<int>(found->first)});
    }
    if (stacked_ && !shared) {
      const std::size_t size = given.bytes.size() / experts_;
      given.bytes = given.bytes.subspan(expert * size, size);
      given.shape.erase(given.shape.begin());
    }
    return given;
  }
  return std::nullopt;
}

ExpertTensor HubTensors::require(Kind kind, int expert, std::initializer_list<std::string_view> suffixes) {
  if (std::optional<ExpertTensor> found = find(kind, expert, suffixes)) return std::move(*found);
  throw bad_file("layer {}: the tensor {} of {}{} is missing", layer_,
                 fmt::join(suffixes.begin(), suffixes.end(), " or "),
                 stacked_ ? "" : fmt::format("expert {}'s ", expert), kind_name(kind));
}

void HubTensors::refuse_unused() const {
  for (const auto& entry : tensors_) {
    if (!entry.second.used) refuse_unknown_tensor(entry.second.whole.tensor->name);
  }
}

}  // namespace hostmoe::checkpoint
