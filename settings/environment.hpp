// The one place where hostmoe reads the environment. Nothing is cached: each function sees it as it is at that moment.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "settings/table.hpp"

namespace hostmoe::settings {

// Returns the variable's value in its canonical spelling, such as "1" for "On" and "in_place" for "in-place", or
// nothing if it is unset or blank. Throws Error for a value that its row does not allow, and for a name without a row.
std::optional<std::string> read(std::string_view name);

// Describes the values that the row allows, for error messages and the docs.
std::string allowed_values(const Setting& setting);

// Returns a warning for each HOSTMOE_ variable that is not in the table, unless an earlier call has returned it.
std::vector<std::string> new_warnings();

}  // namespace hostmoe::settings
