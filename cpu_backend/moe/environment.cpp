#include "cpu_backend/moe/environment.hpp"

#include <fmt/format.h>

#include <charconv>
#include <cstdlib>

#include "hostmoe/error.hpp"
#include "topology/id_list.hpp"
#include "topology/placement.hpp"

namespace hostmoe::moe {
namespace {

int number_up_to(int most, std::string_view text) {
  int number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error == std::errc() && end == text.data() + text.size() && number >= 0 && number <= most) return number;
  throw Error(ErrorKind::invalid_argument, "not such a number");
}

Handoff handoff_named(std::string_view name) {
  if (name == "automatic") return Handoff::automatic;
  if (name == "memory_operations") return Handoff::memory_operations;
  if (name == "host_functions") return Handoff::host_functions;
  throw Error(ErrorKind::invalid_argument, "no such hand-off");
}

}  // namespace

Settings with_environment(const BackendOptions& options) {
  Settings settings{options};
  BackendOptions& filled = settings.options;
  const auto read = [&](const char* name, std::string_view expected, const auto& apply) {
    const char* text = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): nothing here sets any
    if (text == nullptr || *text == '\0') return;
    try {
      apply(text);
    } catch (const Error&) {
      throw Error(ErrorKind::invalid_argument, fmt::format("{} must be {}, not '{}'", name, expected, text));
    }
    settings.notes.push_back(fmt::format("the environment has {}={}", name, text));
  };
  if (options.threads == 0) {
    read("HOSTMOE_THREADS", fmt::format("a whole number up to {}", topology::kMaxThreads),
         [&](const char* text) { filled.threads = number_up_to(topology::kMaxThreads, text); });
  }
  // The two lists narrow each other, so one from the environment could take CPUs away from an explicit one.
  if (options.cpus.empty() && options.nodes.empty()) {
    read("HOSTMOE_CPUS", "a list such as 0-3,8", [&](const char* text) { filled.cpus = topology::parse_ids(text); });
    read("HOSTMOE_NODES", "a list such as 0-1,3", [&](const char* text) { filled.nodes = topology::parse_ids(text); });
  }
  if (options.huge_pages) {
    read("HOSTMOE_HUGE_PAGES", "0 or 1", [&](const char* text) { filled.huge_pages = number_up_to(1, text) == 1; });
  }
  if (options.handoff == Handoff::automatic) {
    read("HOSTMOE_HANDOFF", "automatic, memory_operations or host_functions",
         [&](const char* text) { filled.handoff = handoff_named(text); });
  }
  return settings;
}

}  // namespace hostmoe::moe
