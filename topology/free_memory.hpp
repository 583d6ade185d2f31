// How much more memory the process can touch before the kernel kills it or swaps.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

namespace hostmoe::topology {

// The least that the system and this process's cgroups have left, counting caches as free. `root` holds proc and sys.
std::optional<std::uint64_t> read_free_memory(const std::filesystem::path& root = "/");

// What a NUMA node can give without swapping: its free memory and its page cache, less the kernel's reserve.
std::optional<std::uint64_t> read_free_memory_on(int node, const std::filesystem::path& root = "/");

// How many more bytes the process may map under `ulimit -v`. It is infinite if there is no such limit.
double read_free_addresses();

// The most memory that this program has had resident. getrusage's figure would include what came before exec.
std::uint64_t read_peak_resident_bytes();

}  // namespace hostmoe::topology
