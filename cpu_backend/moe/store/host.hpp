// What a store needs from its backend while it is being loaded.
#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "cpu_backend/runtime/worker_pool.hpp"
#include "kernels/contract.hpp"
#include "topology/pages.hpp"

namespace hostmoe::moe {

class StoreHost {
 public:
  [[nodiscard]] virtual const kernels::KernelTable& kernels() const = 0;
  [[nodiscard]] virtual std::span<const topology::Partition> partitions() const = 0;
  [[nodiscard]] virtual runtime::WorkerPool& pool() = 0;

  // Returns untouched memory, which is bound to the partition's node if the system allows it. See Pages.
  [[nodiscard]] virtual topology::Pages allocate(int partition, std::size_t bytes, std::size_t capacity) = 0;

  // Takes a layer's memory, a mapping for each partition, once it has been filled. Moves the pages that have spilled to
  // their own nodes, and warns of those that do not fit.
  virtual void keep_local(std::span<const topology::Pages> memory) = 0;

  [[nodiscard]] virtual topology::PageSize page_size() const = 0;

  // Whether there are several partitions, and each is on a node of this machine.
  [[nodiscard]] virtual bool spans_nodes() const = 0;

  // This tells backends apart. Their addresses would not, since a new backend may be where an old one was.
  const std::shared_ptr<const void> identity = std::make_shared<char>();

 protected:
  ~StoreHost() = default;
};

}  // namespace hostmoe::moe
