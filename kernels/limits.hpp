// Limits far above real models. They keep every count and offset within its type.
#pragma once

namespace hostmoe::kernels {

inline constexpr int kMaxExperts = 1 << 16;
inline constexpr int kMaxLayerWidth = 1 << 18;

}  // namespace hostmoe::kernels
