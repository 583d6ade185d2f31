// The names of experts' tensors in safetensors, and one layer's tensors by what they are for.
#pragma once

#include <map>
#include <optional>
#include <string_view>
#include <tuple>

#include "checkpoint/hub/files.hpp"

namespace hostmoe::checkpoint {

enum class Kind { gate, up, down, gate_up, unknown };

struct HubName {
  int layer = 0;
  int expert = TensorUse::kStacked;
  Kind kind = Kind::unknown;
  std::string_view suffix{};  // what follows the projection's name, such as "weight" or "weight_scale_inv"
};

// Cuts a name down to what follows the number of its layer. It gives nothing unless that is one of the language
// model's.
std::optional<int> take_layer(std::string_view& name);

// Nothing unless the tensor belongs to the language model's routed experts.
std::optional<HubName> parse_hub_name(std::string_view name);

// One expert's tensor, or its share of a stacked one.
struct ExpertTensor {
  const HubTensor* tensor = nullptr;
  const ModelFile* file = nullptr;
  std::vector<std::int64_t> shape{};
  std::span<const std::byte> bytes{};  // These are mapped, and so must not be touched while a layer is described.

  [[nodiscard]] const std::string& dtype() const { return tensor->entry.dtype; }
  [[nodiscard]] std::string label() const;

  // Both throw an Error that names the tensor. The second is for one that may be sound, but that we cannot read.
  [[noreturn]] void fail(std::string_view cause) const;
  [[noreturn]] void refuse(std::string_view cause) const;
};

class HubTensors {
 public:
  // Throws Error if two tensors are for the same thing, or one is beyond the limits or its file.
  HubTensors(const HubFiles& files, int layer, LayerStorage& storage);

  [[nodiscard]] int experts() const { return experts_; }
  [[nodiscard]] bool is_stacked() const { return stacked_; }
  [[nodiscard]] bool has(Kind kind) const;

  // The first of these suffixes that the projection has.
  std::optional<ExpertTensor> find(Kind kind, int expert, std::initializer_list<std::string_view> suffixes);

  // The same, but it throws Error if there is none.
  ExpertTensor require(Kind kind, int expert, std::initializer_list<std::string_view> suffixes);

  [[nodiscard]] std::vector<std::byte> read(const ExpertTensor& given) const { return storage_.read(given.bytes); }

  void refuse_unused() const;

 private:
  struct Known {
    ExpertTensor whole;
    bool used = false;
  };

  void count_experts();

  int layer_;
  LayerStorage& storage_;
  std::map<std::tuple<Kind, int, std::string_view>, Known> tensors_;
  int experts_ = 0;
  bool stacked_ = false;
};

}  // namespace hostmoe::checkpoint
