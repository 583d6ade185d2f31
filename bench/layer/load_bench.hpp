// Times loading all of a checkpoint's layers, and watches the memory meanwhile.
#pragma once

#include <cstddef>

#include "hostmoe/hostmoe.hpp"

namespace hostmoe::bench {

struct LoadTiming {
  int layers = 0;
  double seconds = 0;  // from opening the checkpoint on
  std::size_t source_bytes = 0;
  std::size_t weight_bytes = 0;
  std::size_t peak_resident_bytes = 0;  // of the whole process, mapped files included
};

// The options' progress counts layers.
LoadTiming time_load(Backend& backend, const std::filesystem::path& path, const std::optional<Activation>& activation,
                     LayerOptions options);

}  // namespace hostmoe::bench
