// Keeps second copies of the weights out of the resident set.
#pragma once

#include <cstddef>
#include <span>

namespace hostmoe::llama {

// Gives up the whole pages within private memory, whose contents are lost.
void discard_pages(std::span<const std::byte> bytes);

// Does the same only if the bytes lie in a file's shared mapping, where nothing is lost.
void unload_if_mapped(std::span<const std::byte> bytes);

}  // namespace hostmoe::llama
