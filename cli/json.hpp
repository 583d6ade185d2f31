// What the commands' JSON output shares. Keys keep the order in which they are set.
#pragma once

#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <optional>

namespace hostmoe::cli {

using Json = nlohmann::ordered_json;

template <class T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

// A path may hold bytes that are no UTF-8.
inline void print_json(const Json& object) {
  fmt::print("{}\n", object.dump(-1, ' ', false, Json::error_handler_t::replace));
}

}  // namespace hostmoe::cli
