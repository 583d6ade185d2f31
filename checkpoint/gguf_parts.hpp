// A GGUF model in one file, or split as NAME-00001-of-0000N.gguf and opened by any part.
#pragma once

#include <deque>
#include <filesystem>

#include "checkpoint/gguf.hpp"
#include "io/file.hpp"

namespace hostmoe::checkpoint {

struct GgufParts {
  // Throws Error, naming the part, if one is missing, malformed or of another model.
  explicit GgufParts(const std::filesystem::path& path);

  std::deque<io::InputFile> files;
  GgufHeader header;  // the first part's metadata, and the tensors of all
};

}  // namespace hostmoe::checkpoint
