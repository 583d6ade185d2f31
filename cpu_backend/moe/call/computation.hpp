// What the calls of one layer compute, and with which kernels. It is fixed when the layer is loaded.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "cpu_backend/moe/call/meter.hpp"
#include "cpu_backend/moe/schedule/chunk.hpp"
#include "cpu_backend/moe/store/layer_weights.hpp"
#include "kernels/multiplier.hpp"

namespace hostmoe::moe {

struct KernelChoice {
  int from_tokens;  // Experts with fewer routes pass this choice over.
  const kernels::InputCodec* input;
  std::shared_ptr<kernels::Multiplier> multiplier;

  // As in kernels::BuiltinKernel; oneDNN has none of these.
  kernels::MultiplyKernel multiply_rows = nullptr;
  int row_tokens = 0;
  kernels::MultiplyKernel multiply_loose = nullptr;
};

// One projection, with the kernels that multiply by it.
struct Operator {
  const HeldProjection* weights;

  // An expert takes the first choice that accepts it. The last accepts all.
  std::vector<KernelChoice> choices;

  kernels::ExpandKernel expand;

  // This is set for a codebook format, whose panels must be turned into its wide form before they are multiplied.
  kernels::WidenKernel widen;

  // These describe a panel as the multipliers get it.
  int columns;
  std::size_t panel_bytes;

  // How many panels are readied at once for a group with few tokens, and with many. Both are 0 if the store's can be
  // used as they are.
  int least_readied_panels;
  int most_readied_panels;

  // What each thread needs: room for those, and behind it for one that the store builds before it is widened.
  std::size_t readied_bytes;
  std::size_t scratch_bytes;

  [[nodiscard]] const Store& store() const { return *weights->store; }

  [[nodiscard]] const KernelChoice* first_choice(int tokens) const {
    const KernelChoice* choice = choices.data();
    while (tokens < choice->from_tokens) ++choice;
    return choice;
  }
};

struct Computation {
  const kernels::KernelTable* kernels;
  const Residency* residency;
  Outline outline;
  Pager* pager = nullptr;              // Only an in-place layer has one.
  PagePlacer* placer = nullptr;        // That also needs several nodes.
  const SourceFiles* files = nullptr;  // This is set if there is a pager.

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
};

}  // namespace hostmoe::moe
