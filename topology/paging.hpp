// Tells the kernel which pages of a mapped file will be read, and which will not. All of it is advice: it works on any
// memory, and a refusal changes nothing but the speed.
#pragma once

#include <cstddef>
#include <span>

namespace hostmoe::topology {

// Starts reading those of the pages that are not in memory, and no others. Returns whether there were any.
bool request_pages(std::span<const std::byte> bytes);

// Makes the pages the first to go when memory is short.
void cool_pages(std::span<const std::byte> bytes);

}  // namespace hostmoe::topology
