// The header of a GGUF file, versions 2 and 3: typed metadata, then a table of tensors.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "io/file.hpp"

namespace hostmoe::checkpoint {

inline constexpr const char* kArchitectureKey = "general.architecture";

struct GgufTensor {
  std::vector<std::uint64_t> shape;  // fastest dimension first
  std::uint32_t type = 0;
  std::uint64_t offset = 0;  // from the start of the file; not yet checked against its size
  int part = 0;              // which file of a split model

  // The bytes up to the next tensor of its file, or for the last up to the file's end.
  std::uint64_t room = 0;
  bool is_last = false;
  std::uint64_t alignment = 1;
};

struct GgufHeader {
  // Numbers of every type, a single one as a list of one. Long lists (the vocabulary) are left out.
  std::map<std::string, std::vector<double>> numbers;
  std::map<std::string, std::string> strings;
  std::map<std::string, GgufTensor> tensors;

  [[nodiscard]] std::optional<double> number(const std::string& key) const;

  // It is empty if the file names none.
  [[nodiscard]] std::string_view architecture() const;
};

// Throws Error, without the file's name, for anything malformed.
GgufHeader parse_gguf(const io::Mapping& file);

inline constexpr std::uint32_t kGgmlTypes = 44;

// Whether the id is of a type that only ik_llama.cpp has.
inline bool is_ik_type(std::uint32_t type) { return type >= 133 && type < 400; }

// The name of a type id, such as "Q4_K".
std::string ggml_type_name(std::uint32_t type);

}  // namespace hostmoe::checkpoint
