// Takes arbitrary bytes through the checkpoint readers, down to every row, for the fuzzers and the property test.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace hostmoe::test {

// Each returns whether some layer was read. Anything but an Error that escapes, or any access out of bounds, is a bug.
bool read_gguf(std::string_view file);

// config.json, a zero byte, and then a safetensors file. Mutations seldom keep shapes and offsets in step, so in its
// place may stand a line break and a line "name dtype size..." for each tensor. Each then gets an allocation of its
// own. The JSON stands for params.json if it has "dim", and for the index too if it has a weight_map.
bool read_safetensors(std::string_view input);

// Valid inputs that cover the arrangements and encodings.
std::vector<std::string> gguf_samples();
std::vector<std::string> safetensors_samples();

}  // namespace hostmoe::test
