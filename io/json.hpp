// JSON from files that users bring.
#pragma once

#include <cstddef>
#include <nlohmann/json.hpp>
#include <span>

namespace hostmoe::io {

// Also takes a byte-order mark, and reads Python's Infinity and NaN as null. Throws Error, without a file's name, for
// anything but an object of bounded size.
nlohmann::json parse_json_object(std::span<const std::byte> bytes);

}  // namespace hostmoe::io
