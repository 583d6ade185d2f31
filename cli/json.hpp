// What the commands' JSON output shares. Keys keep the order in which they are set.
#pragma once

#include <nlohmann/json.hpp>
#include <optional>

namespace hostmoe::cli {

using Json = nlohmann::ordered_json;

template <class T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

}  // namespace hostmoe::cli
