#include "integrations/llama/workers.hpp"

#include <fmt/format.h>

#include <cstdio>
#include <cstdlib>
#include <mutex>

#include "integrations/llama/ggml.hpp"

namespace hostmoe::llama {
namespace {

std::string_view setting(const char* name) {
  const char* text = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): nothing here sets any
  return text != nullptr ? text : "";
}

void warn(std::string_view warning) { GGML_LOG_WARN("hostmoe: %s\n", std::string(warning).c_str()); }

LayerOptions packing_options() {
  const std::string_view layout = setting("HOSTMOE_LAYOUT");
  if (layout.empty() || layout == "packed") return {};
  if (layout == "widened") return {.layout = Layout::widened};
  throw Error(fmt::format("HOSTMOE_LAYOUT must be packed or widened, not '{}'", layout));
}

}  // namespace

void inform(const std::string& message) {
  if (const std::string_view verbose = setting("HOSTMOE_VERBOSE"); verbose.empty() || verbose == "0") {
    GGML_LOG_INFO("hostmoe: %s\n", message.c_str());
  } else {
    std::fprintf(stderr, "hostmoe: %s\n", message.c_str());
  }
}

std::shared_ptr<Workers> Workers::shared() {
  static std::mutex mutex;
  static std::weak_ptr<Workers> running;
  const std::lock_guard lock(mutex);
  if (std::shared_ptr<Workers> workers = running.lock()) return workers;
  auto workers = std::make_shared<Workers>(Workers{Backend({.log = warn}), packing_options()});
  const BackendInfo info = workers->backend.info();
  inform(fmt::format("{} workers, on {}", info.workers.size(), info.isa));
  running = workers;
  return workers;
}

}  // namespace hostmoe::llama
