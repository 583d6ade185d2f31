// Keeps the process alive when a page of a mapped file cannot be read, because the file has been truncated or the disk
// has failed.
//
// The kernel reports that only by SIGBUS. So `arm` installs a handler, which replaces a guarded mapping by
// zeros and lets the reader go on. Every other SIGBUS goes to whatever handled it before. Whoever reads a guarded
// mapping must look at its flag afterwards.
#pragma once

#include <atomic>
#include <cstddef>
#include <span>

namespace hostmoe::io {

class FaultGuard {
 public:
  // The bytes are a whole mapping, which must outlive the guard. The flag must too, and is set before any zero is read.
  FaultGuard(std::span<const std::byte> mapping, std::atomic<bool>& has_faulted);
  FaultGuard(const FaultGuard&) = delete;
  FaultGuard& operator=(const FaultGuard&) = delete;
  ~FaultGuard();

  // No guard has any effect until this has been called, so a program that needs none keeps its signals to itself.
  static void arm();

  struct Entry;

 private:
  Entry& entry_;
};

}  // namespace hostmoe::io
