// The kernels take FP8's code for NaN for the number 480, since telling the two apart would slow every call. So a
// source looks for that code when it first packs a panel.
#pragma once

#include <atomic>
#include <optional>
#include <vector>

#include "kernels/planes/matrix_view.hpp"

namespace hostmoe::sources {

// Any number of threads may use it at once.
class NanCheck {
 public:
  // All the experts' matrices are like this one.
  NanCheck(const kernels::MatrixView& matrix, int experts);

  // Searches those of the panels that have not passed before, and returns the first row of one that has the code.
  [[nodiscard]] std::optional<int> find_nan(int expert, int first_row, int rows, const std::byte* panels) const;

  // Whether those rows need no search, or have passed it.
  [[nodiscard]] bool has_passed(int expert, int first_row, int rows) const;

 private:
  [[nodiscard]] bool has_nan(const std::byte* panel) const;

  // One row's block has so many FP8 values, from that offset on.
  int fp8_bytes_ = 0;
  int fp8_at_ = 0;

  std::size_t block_bytes_;
  std::size_t panel_bytes_;
  std::size_t panels_in_matrix_;
  mutable std::vector<std::atomic<bool>> has_passed_;  // This has an entry for each panel of each expert.
};

}  // namespace hostmoe::sources
