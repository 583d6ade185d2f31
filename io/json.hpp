// JSON from files that users bring.
#pragma once

#include <cstddef>
#include <nlohmann/json.hpp>
#include <span>

namespace hostmoe::io {

// The library's own destructor allocates for anything that is nested, and so ends the process when memory has run out.
struct JsonDocument {
  JsonDocument() = default;
  JsonDocument(JsonDocument&&) = default;
  ~JsonDocument();

  nlohmann::json root;
};

// Also takes a byte-order mark, and reads Python's Infinity and NaN as null. Throws Error, without a file's name, for
// anything but an object of bounded size.
JsonDocument parse_json_object(std::span<const std::byte> bytes);

}  // namespace hostmoe::io
