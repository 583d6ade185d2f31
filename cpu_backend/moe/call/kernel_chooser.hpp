// Decides, when a layer is loaded, whether oneDNN or the built-in kernels multiply by each projection, and from how
// many tokens on. It keeps oneDNN's primitives, which all of a backend's layers share.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "cpu_backend/moe/call/computation.hpp"
#include "hostmoe/options.hpp"
#include "kernels/dispatch.hpp"
#include "kernels/onednn/kind.hpp"

namespace hostmoe::moe {

// Any thread may use it, also while calls run.
class KernelChooser {
 public:
  KernelChooser(const kernels::SelectedTier& tier, int threads, std::size_t l2_bytes)
      : table_(tier.table), threads_(threads), l2_bytes_(l2_bytes) {}

  // The weights must outlive the result. Throws Error if oneDNN cannot build what the options ask for.
  Operator make_operator(const HeldProjection& weights, bool is_down, const LayerOptions& options);

  [[nodiscard]] std::size_t buffer_bytes() const { return buffer_bytes_.load(); }

 private:
  std::shared_ptr<kernels::Multiplier> onednn_multiplier(kernels::OneDnnKind kind);

  const kernels::KernelTable& table_;
  int threads_;
  std::size_t l2_bytes_;
  std::mutex mutex_;
  std::vector<std::pair<kernels::OneDnnKind, std::shared_ptr<kernels::Multiplier>>> onednn_;
  std::atomic<std::size_t> buffer_bytes_{0};
};

}  // namespace hostmoe::moe
