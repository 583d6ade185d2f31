// A GGUF model in one file, or split as NAME-00001-of-0000N.gguf and opened by any part.
#pragma once

#include <filesystem>
#include <vector>

#include "checkpoint/gguf/header.hpp"
#include "checkpoint/layer_storage.hpp"

namespace hostmoe::checkpoint {

struct GgufParts {
  std::vector<ModelFile> files;
  GgufHeader header;  // the first part's metadata, and the tensors of all
};

// Throws Error, naming the part, if one is missing, malformed or of another model.
GgufParts open_gguf_parts(const std::filesystem::path& path, Download download = Download::finished);

}  // namespace hostmoe::checkpoint
