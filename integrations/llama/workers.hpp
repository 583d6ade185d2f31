// The one hostmoe backend that all models in the process share, and what the environment says about it.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>

#include "hostmoe/hostmoe.hpp"

namespace hostmoe::llama {

class Workers {
 public:
  Workers();

  // They start with the first weights, and stop when the last are freed. Throws Error for a bad setting.
  static std::shared_ptr<Workers> shared();

  // Starts them while the model loads, for weights in ggml's buffers, which we see only in the first graph. By then
  // `--numa` may have widened the affinity that numactl gave. Returns whether they have started.
  static bool start_early();

  // Tells the user that the plug-in is on, once for each way in which it holds experts.
  void announce(Layout held, bool is_quantized, bool ggml_keeps_its_own);

  // The plug-in applies these two settings itself, since it knows who owns a tensor and how ggml will read it back.
  const std::optional<Layout> layout;
  const int quantize_bits;

  Backend backend;

 private:
  std::mutex mutex_;
  std::set<std::string> announced_;
};

// To stderr, since llama.cpp hides ggml's lines unless it is verbose.
void say(const std::string& message);

// To ggml's log, or with HOSTMOE_VERBOSE to stderr: llama.cpp hides such lines, and may lose its last ones at exit.
void inform(const std::string& message);

}  // namespace hostmoe::llama
