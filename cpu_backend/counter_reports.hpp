// A backend's counters as text, for people and for Prometheus.
#pragma once

#include <span>
#include <string>

#include "cpu_backend/moe/meter_list.hpp"

namespace hostmoe {

// This also has the rates that people would otherwise work out by hand.
std::string json_report(const moe::Reading& total, std::span<const moe::LayerReading> layers);

// In the text exposition format. Every series names its process and its backend, since a collector merges all the files
// of a folder, and refuses a series that it meets twice.
std::string prometheus_report(const moe::Reading& total, std::span<const moe::LayerReading> layers, int process,
                              int backend);

}  // namespace hostmoe
