// The one place where hostmoe reads the environment. Nothing is cached: each function sees it as it is at that moment.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "settings/table.hpp"
#include "topology/id_list.hpp"

namespace hostmoe::settings {

// Returns the variable's value in its canonical spelling, such as "1" for "On" and "in_place" for "in-place", or
// nothing if it is unset or blank. Throws Error for a value that its row does not allow, and for a name without a row.
std::optional<std::string> read(std::string_view name);

// Turns a valid value in its canonical spelling into a flag, a number, a list of ids or an enumerator.
template <class T>
T parse(const std::string& text) {
  if constexpr (std::is_enum_v<T>) {
    return static_cast<T>(std::ranges::find(names_of(T{}), text) - names_of(T{}).begin());
  } else if constexpr (std::is_integral_v<T>) {
    return static_cast<T>(std::stoll(text));
  } else {
    return topology::parse_ids(text);
  }
}

template <class T>
std::optional<T> read_as(std::string_view name) {
  const std::optional<std::string> text = read(name);
  return text ? std::optional(parse<T>(*text)) : std::nullopt;
}

// Returns a variable that is no setting of ours, such as PATH, exactly as it is, or nothing if it is unset.
std::optional<std::string> read_foreign(const char* name);

// The bytes in a size such as "8GB" or "1.5 GiB", or nothing if that is none.
std::optional<std::uint64_t> parse_size(const std::string& text);

// Forgives case, hyphens in place of underscores, and "auto" for "automatic".
std::string canonical_name(std::string name);

// Describes the values that the row allows, for error messages and the docs.
std::string allowed_values(const Setting& setting);

// Returns a warning for each HOSTMOE_ variable that is not in the table, unless an earlier call has returned it.
std::vector<std::string> new_warnings();

}  // namespace hostmoe::settings
