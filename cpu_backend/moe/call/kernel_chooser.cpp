#include "cpu_backend/moe/call/kernel_chooser.hpp"

#include <algorithm>
#include <bit>

#include "kernels/onednn/choice.hpp"
#include "kernels/rounding.hpp"

namespace hostmoe::moe {

Operator KernelChooser::make_operator(const HeldProjection& weights, bool is_down, const LayerOptions& options) {
  const StoredShape& shape = weights.store->shape;
  const kernels::FormatInfo& format = shape.format->wide();
  const kernels::FormatKernels own = table_.format(format.index);
  std::vector<KernelChoice> choices;

  if (options.kernels != Kernels::builtin) {
    const bool always = options.kernels == Kernels::onednn;
    // oneDNN gets operands narrower than floats only if it is asked for, or if they can go to AMX.
    const kernels::OneDnnKind kind = !options.precise && (always || table_.matmul.has_amx)
                                         ? kernels::onednn_kind(table_, format, shape.padded_columns(), !is_down)
                                         : kernels::OneDnnKind{};
    const std::optional<int> tokens = always ? 1
                                      : kind.operands == kernels::Operands::floats
                                          ? kernels::sgemm_break_even(table_, format)
                                          : kernels::amx_break_even(format);
    if (tokens) {
      choices.push_back({*tokens, kernels::onednn_input(table_, format, kind), onednn_multiplier(kind)});
    }
  }
  const kernels::BuiltinKernel builtin = options.precise ? own.precise : own.usual;
  choices.push_back({0, builtin.input, std::make_shared<kernels::BuiltinMultiplier>(builtin.multiply),
                     builtin.multiply_rows, builtin.row_tokens, builtin.multiply_loose});

  const kernels::WidenKernel widen = table_.format(shape.format->index).widen;
  const std::size_t panel_bytes = format.panel_bytes(shape.padded_columns());

  // The readied panels share L2 with as many that are being prefetched, and with the activations. Two are the most
  // that a kernel's registers hold.
  constexpr std::size_t kReadiedBytes = std::size_t{160} << 10;
  constexpr std::size_t kBandPanels = kernels::kMaxTileRows / kernels::kPanelRows;
  const int least = std::max(weights.store->least_built_panels(), widen != nullptr ? 1 : 0);
  const int fitting = static_cast<int>(std::clamp<std::size_t>(kReadiedBytes / panel_bytes, 2, kBandPanels));
  const int most = least == 0 ? 0 : std::max(least, static_cast<int>(std::bit_floor(static_cast<unsigned>(fitting))));
  const std::size_t readied_bytes = round_up(most * panel_bytes, kCacheLineBytes);
  const std::size_t narrow_bytes =
      widen != nullptr && weights.store->least_built_panels() > 0 ? shape.panel_bytes() : 0;
  return {.weights = &weights,
          .choices = std::move(choices),
          .expand = own.expand,
          .widen = widen,
          .columns = shape.padded_columns(),
          .panel_bytes = panel_bytes,
          .least_readied_panels = least,
          .most_readied_panels = most,
          .readied_bytes = readied_bytes,
          .scratch_bytes = readied_bytes + round_up(narrow_bytes, kCacheLineBytes)};
}

// Calls run one at a time, so all layers can use the same primitives and buffers.
std::shared_ptr<kernels::Multiplier> KernelChooser::onednn_multiplier(kernels::OneDnnKind kind) {
  const std::lock_guard lock(mutex_);
  for (const auto& [built_for, multiplier] : onednn_) {
    if (built_for == kind) return multiplier;
  }
  const auto& added = onednn_.emplace_back(kind, kernels::make_onednn_multiplier(table_, kind, threads_)).second;
  buffer_bytes_ += added->buffer_bytes();
  return added;
}

}  // namespace hostmoe::moe
