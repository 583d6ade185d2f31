#include "integrations/llama/workers.hpp"

#include <fmt/format.h>
#include <sched.h>

#include <cstdio>

#include "integrations/llama/ggml.hpp"
#include "settings/environment.hpp"

namespace hostmoe::llama {
namespace {

std::mutex starting;
std::weak_ptr<Workers> running;
std::shared_ptr<Workers> started_early;  // It keeps them until the first weights do.

// ggml's graphs leave the thread's affinity narrower with `-C`, and wider with `--numa`. While this lives, the thread
// has the affinity under which the workers first started, so that those of a later model get the same cores.
class FirstAffinity {
 public:
  FirstAffinity() {
    if (sched_getaffinity(0, sizeof present_, &present_) != 0) return;
    static const cpu_set_t first = present_;
    is_changed_ = !CPU_EQUAL(&first, &present_) && sched_setaffinity(0, sizeof first, &first) == 0;
  }
  FirstAffinity(const FirstAffinity&) = delete;
  FirstAffinity& operator=(const FirstAffinity&) = delete;
  ~FirstAffinity() {
    if (is_changed_) sched_setaffinity(0, sizeof present_, &present_);
  }

 private:
  cpu_set_t present_{};
  bool is_changed_ = false;
};

std::shared_ptr<Workers> find_or_start() {
  std::shared_ptr<Workers> workers = running.lock();
  if (workers) return workers;
  const FirstAffinity as_at_first;
  running = workers = std::make_shared<Workers>();
  return workers;
}

}  // namespace

void say(const std::string& message) { std::fprintf(stderr, "hostmoe: %s\n", message.c_str()); }

void inform(const std::string& message) {
  if (settings::read("HOSTMOE_VERBOSE") != "1") {
    GGML_LOG_INFO("hostmoe: %s\n", message.c_str());
  } else {
    say(message);
  }
}

Workers::Workers()
    : layout(settings::read_as<Layout>("HOSTMOE_LAYOUT")),
      quantize_bits(settings::read_as<int>("HOSTMOE_QUANTIZE").value_or(0)) {}

std::shared_ptr<Workers> Workers::shared() {
  const std::lock_guard lock(starting);
  std::shared_ptr<Workers> workers = find_or_start();
  started_early.reset();
  return workers;
}

bool Workers::start_early() try {
  const std::lock_guard lock(starting);
  if (running.expired()) started_early = find_or_start();
  return true;
} catch (const std::exception&) {
  return false;
}

void Workers::announce(Layout held, bool is_quantized, bool ggml_keeps_its_own) {
  std::string how(settings::name_of(held));
  if (is_quantized) how += fmt::format(" and quantized to {} bits", quantize_bits);
  if (ggml_keeps_its_own) how += ", beside llama.cpp's copy";
  if (held == Layout::in_place) how = layout && layout != held ? "in place, for lack of memory" : "in place";
  const std::lock_guard lock(mutex_);
  if (!announced_.insert(how).second) return;
  const BackendInfo info = backend.info();
  say(fmt::format("{} workers, on {}, compute the experts {}", info.workers.size(), info.isa, how));
}

}  // namespace hostmoe::llama
