// The paging side of a source: which bytes an expert takes, and which file they come from. It says nothing of what the
// bytes mean.
#pragma once

#include <array>
#include <cstddef>
#include <span>

#include "io/file.hpp"

namespace hostmoe::sources {

struct Extent {
  std::span<const std::byte> bytes{};
  const io::Mapping* mapping = nullptr;  // This is null if the bytes are the caller's.

  [[nodiscard]] const io::InputFile* file() const { return mapping != nullptr ? mapping->file.get() : nullptr; }

  // Takes a file's pages out of the process's resident set. They stay in the page cache.
  void release() const {
    if (mapping != nullptr) mapping->release(bytes);
  }
};

// The codes, the scales and the zero points of one matrix. The last two may be empty.
using Extents = std::array<Extent, 3>;

}  // namespace hostmoe::sources
