// How fast a checkpoint's files can be read, and how to get them out of the page cache.
#pragma once

#include <cstddef>
#include <filesystem>
#include <span>

#include "fixtures/synthetic.hpp"

namespace hostmoe::bench {

using Files = std::span<const std::filesystem::path>;

// Pages that some process has mapped stay.
void drop_from_page_cache(Files files);

// The bytes that this process has had read from storage so far.
double bytes_read_from_storage();

enum class Reading { cached, direct };

// The seconds that several threads take to pread so many extents, from random places in the largest file. Direct reads
// leave the page cache as it is. Throws Error if the file system refuses them.
double time_reads(Files files, int extents, std::size_t extent_bytes, Reading reading, fixtures::Random& random);

}  // namespace hostmoe::bench
