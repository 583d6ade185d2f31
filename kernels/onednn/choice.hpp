// When oneDNN multiplies in place of the built-in kernels, and on which operands.
#pragma once

#include <optional>
#include <string>

#include "kernels/onednn/kind.hpp"
#include "kernels/registry.hpp"

namespace hostmoe::kernels {

std::string onednn_version();

// oneDNN can be built without it, or capped by ONEDNN_MAX_CPU_ISA.
bool onednn_runs_amx();

// For rows of a format that the kernels read: floats wherever nothing narrower is fast and exact enough. Only tall
// tiles repay splitting their inputs into bytes.
OneDnnKind onednn_kind(const KernelTable& table, const FormatInfo& format, int columns, bool tall_tiles);

const InputCodec* onednn_input(const KernelTable& table, const FormatInfo& format, OneDnnKind kind);

// The tokens in a tile from which oneDNN on floats beats the table's own kernel, if it ever does.
std::optional<int> sgemm_break_even(const KernelTable& table, const FormatInfo& format);

// The same for narrower operands on AMX. The two round differently, so this is a fixed rule and not a timed trial: a
// machine must give the same bits at every start.
std::optional<int> amx_break_even(const FormatInfo& format);

}  // namespace hostmoe::kernels
