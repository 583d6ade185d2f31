#include "cpu_backend/moe/call/kernel_chooser.hpp"

#include "kernels/onednn/choice.hpp"

namespace hostmoe::moe {

Operator KernelChooser::make_operator(const HeldProjection& weights, bool is_down, const LayerOptions& options) {
  const StoredShape& shape = weights.shape;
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
      choices.push_back({*tokens, kernels::onednn_input(table_, format, kind),
                         choose_method(weights, table_, l2_bytes_, onednn_multiplier(kind), nullptr)});
    }
  }
  const kernels::BuiltinKernel builtin = options.precise ? own.precise : own.usual;
  auto multiplier = std::make_shared<kernels::BuiltinMultiplier>(builtin.multiply);
  choices.push_back({0, builtin.input, choose_method(weights, table_, l2_bytes_, std::move(multiplier), &builtin)});
  return {&weights, std::move(choices), own.expand, shape.padded_columns(), format.panel_bytes(shape.padded_columns())};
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
