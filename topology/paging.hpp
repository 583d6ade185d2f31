// Tells the kernel which pages of a mapped file will be read, and which will not. All of it is advice: it works on any
// memory, and a refusal changes nothing but the speed.
#pragma once

#include <cstddef>
#include <optional>
#include <span>

namespace hostmoe::topology {

// Starts reading those of the pages that are not in memory, and no others. Returns whether there were any.
bool request_pages(std::span<const std::byte> bytes);

// Returns when they are in memory, and mapped. Before Linux 5.14 it does nothing.
void await_pages(std::span<const std::byte> bytes);

// Makes the pages the first to go when memory is short.
void cool_pages(std::span<const std::byte> bytes);

// Asks for the huge page or large folio that holds the byte to be broken into small pages. Those of a file are then no
// longer mapped in. It has no effect on one that is locked, pinned, shared or not yet written back. Nor has it on
// one that another thread is splitting, moving or asking about, and it does not wait for that thread.
void split_page(const std::byte* address);

// Keeps the kernel from ever joining these pages into huge ones. Those that are huge already stay so. Each stretch that
// touches no other becomes a mapping of its own, and a process may have only 65,530 by default.
void stop_joining_pages(std::span<const std::byte> bytes);

// Moves the pages that begin within the bytes to a NUMA node. A huge page moves as a whole. Those that cannot move, or
// are not mapped in, stay. Unlike hwloc's binding, it leaves no policy behind, which would split the mapping for every
// range.
void move_pages(std::span<const std::byte> bytes, int node);

// The same for the page that holds the byte.
void move_page(const std::byte* address, int node);

// The NUMA node of the page that holds the byte, unless none is mapped in there or the system does not tell.
std::optional<int> node_of_page(const std::byte* address);

}  // namespace hostmoe::topology
