// A device that ggml's scheduler treats as it does CUDA's: its memory is not the host's, it has a type for pinned host
// memory, and it asks for products of 32 tokens or more. ggml's CPU code computes for it.
#pragma once

#include <ggml-backend.h>

namespace hostmoe::test {

inline constexpr const char* kStandInName = "STAND_IN";

// It is registered with ggml for as long as this lives.
class StandInGpu {
 public:
  StandInGpu();
  StandInGpu(const StandInGpu&) = delete;
  StandInGpu& operator=(const StandInGpu&) = delete;
  ~StandInGpu();
};

// Null unless one is registered.
inline ggml_backend_dev_t stand_in_gpu() { return ggml_backend_dev_by_name(kStandInName); }

}  // namespace hostmoe::test
