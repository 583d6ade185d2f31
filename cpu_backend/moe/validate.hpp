// Checks what users pass in, before any of it is read. Each function throws Error, naming the cause.
#pragma once

#include "hostmoe/batch.hpp"
#include "hostmoe/weights.hpp"

namespace hostmoe::moe {

// Limits far above real models. They keep every count and offset within its type.
inline constexpr int kMaxExperts = 1 << 16;
inline constexpr int kMaxLayerWidth = 1 << 18;
inline constexpr int kMaxTopK = 1 << 10;
inline constexpr std::int64_t kMaxTokens = std::int64_t{1} << 40;

void validate(const Experts& experts);

// The expert ids are checked later, as they are read.
void validate(const Batch& batch);

}  // namespace hostmoe::moe
