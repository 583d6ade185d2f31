#pragma once

#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <set>

#include "tests/support/system.hpp"

namespace hostmoe::test {

// Backends that are made while it lives offer their files in a folder of its own.
class WatchedFolder {
 public:
  WatchedFolder() { std::filesystem::create_directory(folder_.path()); }

  // The counters come first, then the metrics, and then the trace.
  [[nodiscard]] std::set<std::filesystem::path> files() const {
    return {std::filesystem::directory_iterator(folder_.path()), {}};
  }

  [[nodiscard]] nlohmann::json watched_counters() const {
    return nlohmann::json::parse(std::ifstream(*files().begin()));
  }

 private:
  TemporaryFile folder_{"watched"};
  Variable variable_{"HOSTMOE_WATCH", folder_.path().c_str()};
};

}  // namespace hostmoe::test
