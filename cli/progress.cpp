#include "cli/progress.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <string>

namespace hostmoe::cli {

std::function<void(int, int)> progress_bar() {
  if (isatty(STDERR_FILENO) == 0) return {};
  return [drawn = std::size_t{0}](int done, int total) mutable {
    constexpr int kWidth = 30;
    if (done < total) {
      const std::string line =
          fmt::format("loading [{:<{}}] {} of {}", std::string(kWidth * done / total, '#'), kWidth, done, total);
      fmt::print(stderr, "\r{}", line);
      drawn = line.size();
    } else if (drawn > 0) {
      fmt::print(stderr, "\r{}\r", std::string(drawn, ' '));
      drawn = 0;
    }
  };
}

}  // namespace hostmoe::cli
