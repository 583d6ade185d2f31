#pragma once

#include <nlohmann/json.hpp>
#include <set>
#include <string>

namespace hostmoe::test {

// A call goes by its category here, since its name is its layer's.
inline std::multiset<std::string> span_names(const std::string& trace) {
  std::multiset<std::string> names;
  for (const nlohmann::json document = nlohmann::json::parse(trace);
       const nlohmann::json& event : document["traceEvents"]) {
    if (event["ph"] == "X") names.insert(event.value("cat", event["name"].get<std::string>()));
  }
  return names;
}

}  // namespace hostmoe::test
