#include "cpu_backend/cuda/link.hpp"

#include <fmt/format.h>

#include <cstdio>

#include "hostmoe/error.hpp"

namespace hostmoe::cuda {
namespace {

constexpr const char* kStreamFailure = "a batch on a CUDA stream failed, and its output is NaN";

}  // namespace

void Link::record_failure(const std::exception_ptr& error) noexcept {
  {
    const std::lock_guard lock(failure_mutex_);
    if (failure_) return;
    failure_ = error;
    has_failure_.store(true);
  }
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& cause) {
    (void)std::fprintf(stderr, "hostmoe: %s: %s\n", kStreamFailure, cause.what());  // This allocates nothing.
  }
}

void Link::report_failure() {
  if (!has_failure_.load()) return;
  std::unique_lock lock(failure_mutex_);
  has_failure_.store(false);
  const std::exception_ptr failure = std::exchange(failure_, nullptr);
  lock.unlock();
  try {
    if (failure) std::rethrow_exception(failure);
  } catch (const std::exception& cause) {
    const auto* ours = dynamic_cast<const Error*>(&cause);
    throw Error(ours != nullptr ? ours->kind() : ErrorKind::other, fmt::format("{}: {}", kStreamFailure, cause.what()));
  }
}

}  // namespace hostmoe::cuda
