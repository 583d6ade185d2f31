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
    if (const std::optional<int> tokens = always ? 1 : kernels::onednn_break_even(table_, format, kind)) {
      choices.push_back({*tokens, kernels::onednn_input(table_, format, kind), onednn_multiplier(kind)});
    }
  }
  const kernels::BuiltinKernel builtin = options.precise ? own.precise : own.usual;
  choices.push_back({0, builtin.input, std::make_shared<kernels::BuiltinMultiplier>(builtin.multiply)});

  const kernels::WidenKernel widen = table_.format(shape.format->index).widen;
  const std::size_t panel_bytes = format.panel_bytes(shape.padded_columns());

  // The readied panels share L2 with as many that are being prefetched, and with the activations. Two are the most
  // that a kernel's registers hold.
  constexpr std::size_t kReadiedBytes = std::size_t{160} << 10;
  constexpr std::size_t kBandPanels = kernels::kMaxTileRows / kernels::kPanelRows;
  const std::size_t store_bytes = weights.store->scratch_bytes();
  const std::size_t readied =
      widen == nullptr && store_bytes == 0
          ? 0
          : std::bit_floor(std::clamp<std::size_t>(kReadiedBytes / panel_bytes, 2, kBandPanels));
  const std::size_t wide_bytes = widen != nullptr ? round_up(readied * panel_bytes, kCacheLineBytes) : 0;
  const std::size_t earlier_panels = widen == nullptr && readied > 0 ? (readied - 1) * panel_bytes : 0;
  return {.weights = &weights,
          .choices = std::move(choices),
          .expand = own.expand,
          .widen = widen,
          .columns = shape.padded_columns(),
          .panel_bytes = panel_bytes,
          .readied_panels = static_cast<int>(readied),
          .wide_scratch_bytes = wide_bytes,
          .scratch_bytes = wide_bytes + round_up(earlier_panels + store_bytes, kCacheLineBytes)};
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
