// libFuzzer's entry points. The last argument is the corpus, a folder named gguf or safetensors.
#include <cstdint>
#include <filesystem>
#include <fstream>

#include "tests/checkpoint/fuzz/readers.hpp"

namespace {
bool is_gguf = false;
}  // namespace

extern "C" int LLVMFuzzerInitialize(const int* count, char*** arguments) {
  const std::filesystem::path last = (*arguments)[*count - 1];
  is_gguf = last.filename().string().starts_with("gguf");
  if (!std::filesystem::is_directory(last)) return 0;  // a finding, to be replayed
  for (int index = 0;
       const std::string& sample : is_gguf ? hostmoe::test::gguf_samples() : hostmoe::test::safetensors_samples()) {
    std::ofstream(last / ("sample-" + std::to_string(index++)), std::ios::binary) << sample;
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  is_gguf ? hostmoe::test::read_gguf(input) : hostmoe::test::read_safetensors(input);
  return 0;
}
