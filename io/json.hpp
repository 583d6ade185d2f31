// JSON from files that users bring.
#pragma once

#include <cstddef>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <span>
#include <vector>

namespace hostmoe::io {

// The library's own destructor allocates for anything that is nested, and so ends the process when memory has run out.
struct JsonDocument {
  JsonDocument() = default;
  JsonDocument(JsonDocument&&) = default;
  ~JsonDocument();

  nlohmann::json root;
};

// The text for parse_json_object. Throws Error, naming the file, if it cannot be read or is too long.
std::vector<std::byte> read_json_file(const std::filesystem::path& path);

// Also takes a byte-order mark and UTF-16. It reads Python's Infinity as null, and its NaN and -Infinity as a string,
// which no setting takes for a number. Throws Error, without a file's name, for anything but an object of bounded size.
JsonDocument parse_json_object(std::span<const std::byte> bytes);

}  // namespace hostmoe::io
