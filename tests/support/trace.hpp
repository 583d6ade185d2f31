#pragma once

#include <nlohmann/json.hpp>
#include <set>
#include <string>

namespace hostmoe::test {

inline std::multiset<std::string> span_names(const std::string& trace) {
  std::multiset<std::string> names;
  for (const nlohmann::json document = nlohmann::json::parse(trace);
       const nlohmann::json& event : document["traceEvents"]) {
    if (event["ph"] == "X") names.insert(event["name"].get<std::string>());
  }
  return names;
}

}  // namespace hostmoe::test
