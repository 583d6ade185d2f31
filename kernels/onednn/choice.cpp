#include "kernels/onednn/choice.hpp"

#include <fmt/format.h>
#include <pthread.h>
#include <sys/mman.h>

#include <dnnl.hpp>
#include <mutex>

#include "hostmoe/error.hpp"

namespace hostmoe::kernels {
namespace {

// oneDNN holds locks of its own while it starts up and builds primitives, and a child of fork() would find them held
// for ever. So fork() waits for that to end. The lock is the process's, as those are.
std::mutex building;

[[gnu::constructor]] void hold_fork_while_building() {
  pthread_atfork([] { building.lock(); }, [] { building.unlock(); }, [] { building.unlock(); });
}

// oneDNN crashes if it cannot map the memory for its code.
void require_address_space() {
  constexpr std::size_t kBytes = std::size_t{128} << 20;  // It reserves up to half as much for sgemm.
  void* room = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (room == MAP_FAILED)
    throw Error(ErrorKind::out_of_memory, "out of memory for oneDNN's code: use the built-in kernels");
  munmap(room, kBytes);
}

bool can_build(OneDnnKind kind) {
  const std::lock_guard lock(building);
  return has_narrow_matmul(kind);
}

// Each of its instruction sets has the bits of those that it includes.
bool onednn_runs([[maybe_unused]] dnnl::cpu_isa isa) {
#ifdef __x86_64__
  const std::lock_guard lock(building);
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
  if (id == Format::int8 && tall_tiles && can_build({Operands::packed_int8, columns}))
    return {Operands::packed_int8, columns};
  const OneDnnKind kind{id == Format::bf16 ? Operands::packed_bf16 : Operands::decoded_bf16, columns};
  return can_build(kind) ? kind : OneDnnKind{};
}

const InputCodec* onednn_input(const KernelTable& table, const FormatInfo& format, OneDnnKind kind) {
  return kind.takes_bf16() ? table.matmul.bf16_inputs : table.format(format.index).precise.input;
}

std::optional<int> sgemm_break_even(const KernelTable& table, const FormatInfo& format) {
  // Measured in docs/internals/measurements.md: it wins only with wider vectors than ours, and then only against the
  // portable kernels, once enough tokens share the decoding.
  return format.is_float && table.lanes < 8 && onednn_runs(dnnl::cpu_isa::avx) ? std::optional(16) : std::nullopt;
}

std::optional<int> amx_break_even(const FormatInfo& format) {
  // Measured in docs/internals/measurements.md. Integer formats are faster on VNNI than decoded for AMX.
  return format.is_float ? std::optional(16) : std::nullopt;
}

std::unique_ptr<Multiplier> make_onednn_multiplier(const KernelTable& table, OneDnnKind kind, int threads) {
  const std::lock_guard lock(building);
  require_address_space();
  return kind.operands == Operands::floats ? make_float_matmul(threads) : make_narrow_matmul(table, kind, threads);
}

}  // namespace hostmoe::kernels
