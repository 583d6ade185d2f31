#pragma once

#include <cfenv>

namespace hostmoe::runtime {

// Tiles round the same way on every thread, whatever rounding or flush-to-zero mode a caller or a task has set. Only
// the modes are saved, since this is on the path of every phase.
class DefaultFloatMode {
 public:
  DefaultFloatMode() {
    fegetmode(&previous_);
    fesetmode(FE_DFL_MODE);
  }
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;
  ~DefaultFloatMode() { fesetmode(&previous_); }

 private:
  femode_t previous_{};
};

}  // namespace hostmoe::runtime
