// Makes an Error of one of the common kinds from a format string, as in: throw bad_file("{} is empty", name).
#pragma once

#include <fmt/format.h>

#include "hostmoe/error.hpp"

namespace hostmoe {

struct ErrorMaker {
  ErrorKind kind;

  template <class... Values>
  [[nodiscard]] Error operator()(fmt::format_string<Values...> text, Values&&... values) const {
    return {kind, fmt::format(text, std::forward<Values>(values)...)};
  }
};

inline constexpr ErrorMaker invalid_argument{ErrorKind::invalid_argument};
inline constexpr ErrorMaker bad_file{ErrorKind::bad_file};
inline constexpr ErrorMaker unsupported{ErrorKind::unsupported};
inline constexpr ErrorMaker other_error{ErrorKind::other};

inline void check_range(std::string_view name, std::int64_t value, std::int64_t lowest, std::int64_t highest) {
  if (value < lowest || value > highest)
    throw invalid_argument("{} must be between {} and {}, not {}", name, lowest, highest, value);
}

// Runs the action, and starts the message of any Error from it with the name, unless that is empty.
template <class Action>
auto naming_errors(const std::string& name, Action action) {
  try {
    return action();
  } catch (const Error& error) {
    if (name.empty()) throw;
    throw Error(error.kind(), name + ": " + error.what());
  }
}

}  // namespace hostmoe
