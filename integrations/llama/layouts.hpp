// Chooses how each tensor is held, and keeps count of what that has cost. The rules are those of Layout::automatic.
// Only the plug-in knows who else reads a tensor, and which are still to come.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "cpu_backend/moe/layout/plan.hpp"
#include "hostmoe/backend.hpp"

namespace hostmoe::llama {

struct TensorFacts {
  moe::PlannedWeights weights;
  bool is_in_page_cache;  // Its pages count as free memory, since the system can drop them.
};

// Any thread may use it.
class Layouts {
 public:
  explicit Layouts(const Backend& backend);

  [[nodiscard]] Layout choose(const TensorFacts& tensor) const;

  // The tensor counts while the result lives, which must not be longer than this. `how` is for the start-up line.
  [[nodiscard]] std::shared_ptr<const void> enter(const TensorFacts& tensor, Layout layout, const std::string& how);

  struct Summary {
    std::string text;  // It is such as "72% widened and 28% packed, for 180 MB more".
    bool has_figures;
  };
  [[nodiscard]] Summary summary() const;

 private:
  const moe::LayoutAdvice advice_;
  mutable std::mutex mutex_;
  std::map<std::string, double> bytes_by_way_;
  double copied_ = 0;
  double extra_ = 0;
};

}  // namespace hostmoe::llama
