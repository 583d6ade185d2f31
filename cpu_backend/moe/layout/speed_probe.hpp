// Measures whether a backend's workers are bound by arithmetic or by memory. No description of a machine tells that:
// the same cores come with two channels of memory or with twelve.
#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <utility>

#include "cpu_backend/moe/call/kernel_chooser.hpp"
#include "cpu_backend/moe/layout/plan.hpp"
#include "cpu_backend/moe/store/host.hpp"

namespace hostmoe::moe {

// It measures each speed when that is first asked for. Any thread may use it.
class SpeedProbe {
 public:
  SpeedProbe(StoreHost& host, KernelChooser& chooser) : host_(host), chooser_(chooser) {}

  // They refer to this probe.
  [[nodiscard]] Speeds speeds();

  // See MemoryOutlook::scratch.
  [[nodiscard]] double scratch_bytes() const;

 private:
  using Subject = std::optional<std::pair<Format, Layout>>;  // The read rate has none.

  double remembered(Subject subject, const std::function<double()>& measure);

  StoreHost& host_;
  KernelChooser& chooser_;
  std::mutex mutex_;
  std::map<Subject, double> known_;
};

}  // namespace hostmoe::moe
