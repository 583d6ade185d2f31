#pragma once

#include <fmt/format.h>

#include <string>

namespace hostmoe::cli {

inline std::string size_text(double bytes) {
  return bytes < 1e9 ? fmt::format("{:.1f} MB", bytes / 1e6)
                     : fmt::format("{:.{}f} GB", bytes / 1e9, bytes < 1e10 ? 2 : 1);
}

}  // namespace hostmoe::cli
