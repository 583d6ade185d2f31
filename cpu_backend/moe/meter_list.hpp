// The meters of one backend: its own, and one for each of its layers, under a name that no other has.
#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "cpu_backend/moe/call/meter.hpp"

namespace hostmoe::moe {

struct LayerReading {
  LayerName name;
  Reading reading;
};

class MeterList {
 public:
  // Most Matrices only hold the weights of a Layer, so they are listed only once they have computed something.
  enum class Listed { at_once, once_called };

  // Makes the meter of a new layer from its Experts::name. Layers without one are numbered as they come. While a name
  // is in use, others get " #2" and so on after it.
  [[nodiscard]] std::shared_ptr<Meter> add(std::string_view name, Listed listed);

  [[nodiscard]] Meter& total() const { return *total_; }

  // The layers that still exist, in the order of their loads.
  [[nodiscard]] std::vector<LayerReading> read_layers() const;

 private:
  // A meter does not strike itself off, since a child of fork() may destroy it and could wait for ever for the lock.
  struct Entry {
    std::weak_ptr<const Meter> meter;
    Listed listed;
  };

  void sweep();
  [[nodiscard]] std::string unused_name(const std::string& wanted);

  const std::shared_ptr<Meter> total_ = std::make_shared<Meter>();
  mutable std::mutex mutex_;
  std::vector<Entry> entries_;
  std::unordered_map<std::string, std::weak_ptr<const Meter>> by_name_;
  std::size_t entries_after_sweep_ = 0;
  std::size_t unnamed_ = 0;
};

}  // namespace hostmoe::moe
