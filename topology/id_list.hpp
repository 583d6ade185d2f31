// Lists of CPUs or nodes as the kernel and taskset write them: "0-3,8".
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace hostmoe::topology {

// Lists each id once, in rising order. Throws Error for a number that cannot be an id.
std::string format_ids(const std::vector<int>& ids);

// Throws Error if the text is not such a list.
std::vector<int> parse_ids(std::string_view text);

}  // namespace hostmoe::topology
