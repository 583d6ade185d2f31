#include "cpu_backend/moe/meter_list.hpp"

#include <fmt/format.h>

#include "cpu_backend/moe/layer_name.hpp"

namespace hostmoe::moe {

std::shared_ptr<Meter> MeterList::add(std::string_view name, Listed listed) {
  LayerName shown = layer_name_of(name);
  const std::lock_guard lock(mutex_);
  // Sweeping only when the list has doubled keeps the time of a load from growing with the number of layers.
  if (entries_.size() >= 2 * entries_after_sweep_) sweep();
  shown.text = unused_name(shown.text.empty() ? fmt::format("unnamed {}", ++unnamed_) : shown.text);
  auto meter = std::make_shared<Meter>(total_, shown);
  entries_.push_back({meter, listed});
  by_name_[shown.text] = meter;
  return meter;
}

void MeterList::sweep() {
  std::erase_if(entries_, [](const Entry& entry) { return entry.meter.expired(); });
  std::erase_if(by_name_, [](const auto& named) { return named.second.expired(); });
  entries_after_sweep_ = entries_.size();
}

std::string MeterList::unused_name(const std::string& wanted) {
  std::string name = wanted;
  for (int copy = 2; !by_name_[name].expired(); ++copy) name = fmt::format("{} #{}", wanted, copy);
  return name;
}

std::vector<LayerReading> MeterList::read_layers() const {
  std::vector<LayerReading> layers;
  const std::lock_guard lock(mutex_);
  for (const Entry& entry : entries_) {
    const std::shared_ptr<const Meter> meter = entry.meter.lock();
    if (!meter) continue;
    const Reading reading = meter->read();
    if (entry.listed == Listed::at_once || reading.all.calls > 0) layers.push_back({*meter->name(), reading});
  }
  return layers;
}

}  // namespace hostmoe::moe
