#include "advice/machine.hpp"

#include <algorithm>

#include "base/errors.hpp"
#include "bench/layer/disk.hpp"
#include "fixtures/gpu.hpp"
#include "topology/free_memory.hpp"

namespace hostmoe::advice {
namespace {

double free_gpu_memory() {
#ifdef HOSTMOE_HAS_CUDA
  try {
    return static_cast<double>(fixtures::Gpu().free_bytes());
  } catch (const Error&) {
    return 0;  // The advice then says that no GPU was found.
  }
#else
  return 0;
#endif
}

// Desktops have two channels of memory, and larger CPUs about one for every eight cores, up to twelve.
double usual_memory_rate(int cores) {
  constexpr double kChannelRate = 35e9;
  return kChannelRate * std::clamp(cores / 8, 2, 12);
}

}  // namespace

Machine find_machine(const MachineDescription& described, int workers_here) {
  const std::optional<std::uint64_t> free = topology::read_free_memory();
  if (!described.ram && !free) throw other_error("cannot tell how much memory is free: give --ram");
  Machine machine{.ram = described.ram.value_or(static_cast<double>(free.value_or(0))),
                  .vram = described.vram ? *described.vram : free_gpu_memory(),
                  .cores = described.cores.value_or(workers_here),
                  .memory_rate = described.memory_rate};
  machine.time_scale = static_cast<double>(workers_here) / machine.cores;
  if (machine.cores > workers_here && !machine.memory_rate) machine.memory_rate = usual_memory_rate(machine.cores);
  return machine;
}

double measure_disk_rate(std::span<const std::filesystem::path> files) {
  // These are about the size of a matrix, and enough of them to even out the disk's delays.
  constexpr int kExtents = 64;
  constexpr std::size_t kExtentBytes = std::size_t{2} << 20;
  fixtures::Random random(1);
  return kExtents * kExtentBytes / bench::time_reads(files, kExtents, kExtentBytes, bench::Reading::direct, random);
}

}  // namespace hostmoe::advice
