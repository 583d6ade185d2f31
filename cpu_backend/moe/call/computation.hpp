// What the calls of one layer compute, and with which kernels. It is fixed when the layer is loaded.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "cpu_backend/moe/ahead/target.hpp"
#include "cpu_backend/moe/call/meter.hpp"
#include "cpu_backend/moe/call/methods.hpp"
#include "cpu_backend/moe/schedule/chunk.hpp"
#include "cpu_backend/moe/store/layer_weights.hpp"

namespace hostmoe::moe {

// A method, with the experts that it is for and the encoding in which it wants their activations.
struct KernelChoice {
  int from_tokens;  // Experts with fewer routes pass this choice over.
  const kernels::InputCodec* input;
  std::unique_ptr<const Method> method;
};

// One projection, with the ways to multiply by it.
struct Operator {
  const HeldProjection* weights;

  // An expert takes the first choice that accepts it. The last accepts all.
  std::vector<KernelChoice> choices;

  // These describe a panel as the kernels get it, which for a codebook format is after widening.
  kernels::ExpandKernel expand;
  int columns;
  std::size_t panel_bytes;

  [[nodiscard]] const KernelChoice* first_choice(int tokens) const {
    const KernelChoice* choice = choices.data();
    while (tokens < choice->from_tokens) ++choice;
    return choice;
  }

  // The last choice is the built-in kernels, whose bits do not depend on the cut.
  [[nodiscard]] bool is_builtin_for(int tokens) const { return first_choice(tokens) == &choices.back(); }

  // All of a projection's methods stage the same panels.
  [[nodiscard]] std::size_t scratch_bytes() const { return choices.back().method->scratch_bytes(); }
};

struct Computation {
  const kernels::KernelTable* kernels;
  const LayerWeights* weights;
  Outline outline;

  // These match the outline's matrices. Gate comes before up.
  std::vector<Operator> first{};
  std::optional<Operator> down{};

  // Every encoding in which one of the first operators may want the hidden states.
  std::vector<const kernels::InputCodec*> input_codecs{};

  Activation activation{};  // Its limit is a real one, or infinite.
  bool router_weight_on_input = false;
  bool router_has_further_ids = false;
  kernels::Prefetch prefetch = kernels::Prefetch::two_streams;
  WorkspaceNeeds needs{};
  std::size_t workspace_limit = 0;  // This is the backend's, less the buffers that its multipliers had at the load.

  std::shared_ptr<Meter> meter{};
  std::size_t expert_bytes = 0;  // A chunk reads so many for each expert that it uses.

  ahead::Target* target = nullptr;  // This is null for Matrices, and if the backend never looks ahead.
};

}  // namespace hostmoe::moe
