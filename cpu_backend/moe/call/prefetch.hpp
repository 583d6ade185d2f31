// Asks for lines that another core has just written. Each takes 100 ns or more to come, and a thread that read them one
// after another would pay that for each.
#pragma once

#include <cstddef>
#include <span>

#include "base/rounding.hpp"

namespace hostmoe::moe {

template <class T>
void prefetch(const T* first, std::size_t count = 1) {
  const std::span bytes = std::as_bytes(std::span(first, count));
  for (std::size_t at = 0; at < bytes.size(); at += kCacheLineBytes) __builtin_prefetch(&bytes[at]);
  if (!bytes.empty()) __builtin_prefetch(&bytes.back());
}

}  // namespace hostmoe::moe
