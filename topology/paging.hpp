// Tells the kernel which pages of a mapped file will be read, and which will not. All of it is advice: it works on any
// memory, and a refusal changes nothing but the speed.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace hostmoe::topology {

// Starts reading those of the pages that are not in memory, and no others. Returns whether there were any.
bool request_pages(std::span<const std::byte> bytes);

// Returns when they are in memory, and mapped. Before Linux 5.14 it does nothing.
void await_pages(std::span<const std::byte> bytes);

// Makes the pages the first to go when memory is short.
void cool_pages(std::span<const std::byte> bytes);

// Moves the pages that begin within the bytes to a NUMA node. Those that cannot move, or are not mapped in, stay.
// Unlike hwloc's binding, it leaves no policy behind, which would split the mapping for every range.
void move_pages(std::span<const std::byte> bytes, int node);

// The NUMA node of each address, or a negative number where there is no page or the system does not tell.
std::vector<int> nodes_of_pages(std::span<const std::byte* const> addresses);

}  // namespace hostmoe::topology
