// The kernels take FP8's code for NaN for the number 480, since telling them apart would slow every call. So a source
// looks for that code when it first packs a panel.
#pragma once

#include <atomic>
#include <vector>

#include "sources/row_source.hpp"

namespace hostmoe::sources {

// Any number of threads may use it at once.
class NanCheck {
 public:
  // NVFP4's scales are FP8 too, except in GGUF's blocks, which define that code as 0.
  explicit NanCheck(const RowSource& source, bool has_separate_scales = false);

  // Throws Error if the panels, which hold those rows, have such a code. It does nothing for other formats.
  void check(RowRun run, const std::byte* panels) const {
    if (!is_checked_.empty()) check_new_panels(run, panels);
  }

  // Whether those rows need no check, or have passed it.
  [[nodiscard]] bool has_passed(RowRun run) const;

 private:
  void check_new_panels(RowRun run, const std::byte* panels) const;

  const RowSource& source_;
  int fp8_bytes_;  // A row's block begins with so many FP8 values.
  std::size_t panels_in_matrix_;
  mutable std::vector<std::atomic<bool>> is_checked_;  // This has an entry for each panel of each expert.
};

}  // namespace hostmoe::sources
