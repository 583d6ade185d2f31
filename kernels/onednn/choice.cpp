#include "kernels/onednn/choice.hpp"

#include <fmt/format.h>

#include <dnnl.hpp>

#include "kernels/onednn/matmuls.hpp"

namespace hostmoe::kernels {
namespace {

// Each of its instruction sets has the bits of those that it includes.
bool onednn_runs([[maybe_unused]] dnnl::cpu_isa isa) {
#ifdef __x86_64__
  const auto wanted = static_cast<unsigned>(isa);
  return (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & wanted) == wanted;
#else
  return false;
#endif
}

}  // namespace

std::string onednn_version() {
  const dnnl::version_t* version = dnnl::version();
  return fmt::format("{}.{}.{}", version->major, version->minor, version->patch);
}

bool onednn_runs_amx() { return onednn_runs(dnnl::cpu_isa::avx512_core_amx); }

OneDnnKind onednn_kind(const KernelTable& table, const FormatInfo& format, int columns, bool tall_tiles) {
  const std::optional<Format> id = format.public_id();
  // In bf16, these would err ten thousand times as much as they do in other engines.
  const bool too_exact = id == Format::f32 || id == Format::f16;
  // That instruction set includes VNNI, without which the int8 sums saturate.
  if (too_exact || table.matmul.pair_columns == nullptr || !onednn_runs(dnnl::cpu_isa::avx512_core_bf16)) return {};
  if (id == Format::int8 && tall_tiles && has_narrow_matmul({Operands::packed_int8, columns}))
    return {Operands::packed_int8, columns};
  const OneDnnKind kind{id == Format::bf16 ? Operands::packed_bf16 : Operands::decoded_bf16, columns};
  return has_narrow_matmul(kind) ? kind : OneDnnKind{};
}

const InputCodec* onednn_input(const KernelTable& table, const FormatInfo& format, OneDnnKind kind) {
  return kind.takes_bf16() ? table.matmul.bf16_inputs : table.format(format.index).precise.input;
}

std::optional<int> sgemm_break_even(const KernelTable& table, const FormatInfo& format) {
  // Measured in docs/performance.md: it wins only with wider vectors than ours, and then only against the portable
  // kernels, once enough tokens share the decoding.
  return format.is_float && table.lanes < 8 && onednn_runs(dnnl::cpu_isa::avx) ? std::optional(16) : std::nullopt;
}

std::unique_ptr<Multiplier> make_onednn_multiplier(const KernelTable& table, OneDnnKind kind, int threads) {
  return kind.operands == Operands::floats ? make_float_matmul(threads) : make_narrow_matmul(table, kind, threads);
}

}  // namespace hostmoe::kernels
