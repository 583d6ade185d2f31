// Builds a layer's graph as llama.cpp does, with variations, and runs it through ggml's scheduler.
#pragma once

#include <ggml-backend.h>
#include <ggml-cpp.h>
#include <ggml.h>

#include <functional>
#include <string>
#include <vector>

namespace hostmoe::test {

inline constexpr int kHidden = 256;
inline constexpr int kIntermediate = 512;
inline constexpr int kExperts = 6;

using Tensor = ggml_tensor*;

struct Design {
  ggml_type type = GGML_TYPE_F32;
  bool has_zero_weights = false;
  bool gated = true;
  bool merged = false;
  bool scaled = false;
  bool biased = false;
  bool lora = false;
  bool weight_on_input = false;
  bool rescaled = false;  // Down's input is, as in Mistral 4.
  bool cached = false;    // It is the CPU's branch of the MoE cache, whose products have -1 for the odd experts.
  bool op_offload = true;
  bool aborts = false;  // The CPU's abort callback says to stop.
  int threads = 2;
  int slots = 3;
  int summed_slots = 3;
  std::function<Tensor(ggml_context*, Tensor gate, Tensor up)> activation = ggml_swiglu_split;

  // Gets the layer's sum, and may add to it. Steps are named "up", "activated", "down" and "weighted".
  std::function<Tensor(ggml_context*, Tensor sum)> epilogue{};
};

struct Outcome {
  std::vector<float> values;
  int whole_layers = 0;  // as the plug-in counts them
  int single_products = 0;
  std::vector<std::string> schedule{};  // each node's operation, backend and type of buffer
  ggml_status status = GGML_STATUS_SUCCESS;
};

// llama.cpp's flags that change where its loader may put experts.
enum class Loading { as_usual, no_repack, no_host };

// Asks the questions that llama.cpp's loader asks about a tensor, and returns the type of buffer that it would choose.
ggml_backend_buffer_type_t choose_buffer_type(Tensor weight, Loading loading);

// The relative difference of the values.
double difference(const Outcome& actual, const Outcome& expected);

// The same weights for the same design, in host memory. Without the plug-in they have names that it does not take.
// If a StandInGpu is registered, it has the nodes before and after the layer.
class Model {
 public:
  Model(Design chosen, bool with_plugin, Loading loading = Loading::as_usual);

  [[nodiscard]] Tensor tensor(const std::string& name) const;

  // `observed` names a node at which the scheduler stops, as for llama.cpp's evaluation callback.
  [[nodiscard]] Outcome run(int tokens, const std::string& observed = "", int first_id = 0) const;

  Design design;

 private:
  void add(const std::string& name, ggml_type type, int columns, int rows, int count);
  Tensor product(ggml_context* context, const std::string& name, Tensor input, Tensor ids, Tensor product_ids,
                 Tensor factors = nullptr) const;
  Tensor layer(ggml_context* context, ggml_cgraph* graph, Tensor input, Tensor ids, Tensor weights) const;

  bool with_plugin_;
  ggml_context_ptr weights_;
  ggml_backend_buffer_ptr buffer_;
};

}  // namespace hostmoe::test
