// The safetensors container: a 64-bit length, a JSON table of tensors of that length, then their bytes.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "io/file.hpp"

namespace hostmoe::io {

struct Tensor {
  std::string dtype;  // as the format spells it: "F32", "BF16", "I64"
  std::vector<std::int64_t> shape;
  std::span<const std::byte> data;  // may be unaligned
};

struct TensorEntry {
  std::string dtype;
  std::vector<std::int64_t> shape;
  std::uint64_t offset;  // from the start of the file
  std::uint64_t size;
};

// 0 for a type that nothing here reads.
int dtype_bits(std::string_view dtype);

// Every entry lies within the file, unless that may be cut, and has the size that its shape needs if dtype_bits knows
// its type. Throws Error, without the file's name, for anything malformed.
std::map<std::string, TensorEntry> parse_safetensors(const Mapping& mapping, bool may_be_cut = false);

class SafetensorsFile {
 public:
  explicit SafetensorsFile(const std::filesystem::path& path);

  // Throws Error if there is no such tensor.
  [[nodiscard]] const Tensor& tensor(const std::string& name) const;

  [[noreturn]] void fail(std::string_view cause) const { file_.fail(cause); }

 private:
  InputFile file_;
  Mapping mapping_;
  std::map<std::string, Tensor> tensors_;
};

void write_safetensors(const std::filesystem::path& path, const std::string& name, const Tensor& tensor);

}  // namespace hostmoe::io
