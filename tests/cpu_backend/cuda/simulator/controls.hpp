// What a test can ask of the simulated driver alone. The library exports one of these as hostmoeSimulatorControls.
#pragma once

#include <chrono>
#include <cstddef>
#include <span>

namespace hostmoe::simulator {

struct Controls {
  std::size_t (*allocations)();
  std::size_t (*pinned_bytes)();
  std::span<std::byte> (*newest_pinned)();
  std::size_t (*limit_pinned)(std::size_t bytes);  // It returns the previous limit.
  std::size_t (*limit_copies)(std::size_t bytes);  // So does this. Longer copies are refused.
  void (*slow_uploads)(std::chrono::nanoseconds for_each_byte);
  void (*allow_snapshots)(std::size_t bytes);  // Copies of that size from the device may meet writes.
  int (*host_functions_run)();
  int (*threads_waiting_for_a_device)();
};

}  // namespace hostmoe::simulator
