// Limits far above real models. They keep every count and offset within its type.
#pragma once

#include <cstdint>

namespace hostmoe {

inline constexpr int kMaxExperts = 1 << 16;
inline constexpr int kMaxLayerWidth = 1 << 18;
inline constexpr int kMaxTopK = 1 << 10;
inline constexpr std::int64_t kMaxTokens = std::int64_t{1} << 40;

}  // namespace hostmoe
