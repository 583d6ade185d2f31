// Fills stores from their sources, on the workers.
#pragma once

#include <functional>
#include <memory>
#include <span>

#include "cpu_backend/moe/store/host.hpp"
#include "cpu_backend/moe/store/store.hpp"
#include "sources/source.hpp"

namespace hostmoe::moe {

// If the two formats differ, the rows are widened or quantized on the way.
struct PackingOrder {
  std::shared_ptr<const sources::Source> source;
  const Store* store;
};

// Packs these experts in the background, a few at a time. After each few, the source's pages are let go, and `progress`
// is called if it is set.
void pack_experts(StoreHost& host, std::span<const PackingOrder> orders, std::span<const int> experts,
                  const std::function<void(int done, int total)>& progress);

}  // namespace hostmoe::moe
