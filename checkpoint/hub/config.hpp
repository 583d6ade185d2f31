// What config.json, or Mistral's params.json, says about the experts.
#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/families.hpp"

namespace hostmoe::checkpoint {

// Tensors show most of an encoding by their names, types and shapes. This is the rest.
struct Quantization {
  std::string method;
  std::array<int, 2> block = {128, 128};  // rows and columns that share an FP8 scale
  int bits = 0;                           // of packed integers; 0 if the config names none or several
  int group_size = 0;                     // likewise
  std::string gptq_format =
      "gptq";  // how a qweight is laid out: gptq, gptq_v2, awq, or what the config calls another way
  std::optional<bool> is_symmetric{};
  bool varies_by_layer = false;        // Some layers have other bits, groups or symmetry.
  bool divides_by_scales = false;      // GPTQModel's FP8, under the names with which others multiply
  std::string_view rotation_key{};     // the setting that says that activations are rotated as the model runs, if any
  bool has_other_nibbles = false;      // Bytes with MXFP4's scales may hold integers, or floats of another size.
  bool says_activation_order = false;  // It counts only while the tensors that show the order are absent.
  std::string malformed{};             // What is wrong with a setting. It matters only for integers in groups.
};

inline constexpr const char* kActivationOrderRefusal =
    "groups in activation order (desc_act, actorder) are not supported";

// An activation's constant. Malformed ones are NaN, so that only a family that reads them is refused.
using Constant = std::optional<double>;

struct HubConfig {
  std::string_view file = "config.json";
  std::string model_type;  // or else the class by which the family was found
  const Family* family = nullptr;
  std::string_view function_key;
  std::optional<std::string> function;
  Constant limit;
  std::optional<std::vector<double>> limits;  // by layer, in place of the above
  Constant alpha;
  Constant situ_gate_cap;
  Constant situ_up_cap;
  bool asks_for_weight_on_input = false;
  bool says_rows_are_halves = false;  // Inkling's gate and up rows usually alternate.
  bool has_zero_experts = false;      // They compute nothing, and have the ids after the others.
  std::optional<int> experts;
  std::vector<int> experts_by_layer;  // in place of the above; 0 where it is not given
  std::optional<int> top_k;
  std::optional<int> hidden_size;  // of the experts' input
  Quantization quantization;

  // Throws Error if it cannot be told.
  [[nodiscard]] Activation activation(int layer) const;

  // It is NaN if it is malformed, or if a list of limits ends too soon.
  [[nodiscard]] Constant limit_of(int layer) const;

  [[nodiscard]] std::optional<int> experts_in(int layer) const;
};

// All throw Error, without the file's name. GPTQ's own file stands in where config.json has no quantization_config.
HubConfig parse_hub_config(std::span<const std::byte> file);
HubConfig parse_mistral_params(std::span<const std::byte> file);
Quantization parse_quantize_config(std::span<const std::byte> file);

}  // namespace hostmoe::checkpoint
