// The one hostmoe backend that all models in the process share, and what the environment says about it.
#pragma once

#include <sched.h>
#include <unistd.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <set>
#include <string>

#include "hostmoe/hostmoe.hpp"
#include "integrations/llama/layouts.hpp"

namespace hostmoe::llama {

class Workers {
 public:
  Workers();
  Workers(const Workers&) = delete;
  Workers& operator=(const Workers&) = delete;
  ~Workers();

  // They start with the first weights, and stop when the last are freed. Throws Error for a bad setting.
  static std::shared_ptr<Workers> shared();

  // Starts them while the model loads, although its weights come only with the first graph. By then `--numa` may have
  // widened the affinity that numactl gave.
  static std::shared_ptr<Workers> start_early();

  // The portable kernels do not, so on a CPU that needs those, everything is left to ggml.
  [[nodiscard]] bool beat_ggml() const { return isa_ != "portable"; }

  // There ggml may have AVX and F16C, which those kernels lack, so it keeps some of the work.
  [[nodiscard]] bool are_on_sse4() const { return isa_ == "sse4"; }

  // There ggml's loops for 16-bit floats fall short of the speed of memory.
  [[nodiscard]] bool are_on_avx2() const { return isa_ == "avx2"; }

  [[nodiscard]] bool are_inherited() const { return getpid() != process_; }

  [[nodiscard]] bool may_look_ahead() const { return may_look_ahead_; }

  // Whether the workers would gain by reading ahead, and are all that the user has asked of a team of so many of ggml's
  // threads.
  [[nodiscard]] bool can_replace_team(int threads);

  // Call this before any weights become inaccessible. A cached Layer may be reading them ahead.
  static void stop_reading_ahead();

  // The start-up line tells the user that the plug-in is on, how it holds the experts, and what that has cost. Weights
  // come one by one, and beside a GPU each layer is a graph of its own, so a line with figures waits for the last.
  void note_new_weights();
  static void end_graph();
  static void announce_now();

  void say_once(const std::string& message);

  // The plug-in applies these two settings itself, since it knows who else reads a tensor.
  const Layout layout;
  const int quantize_bits;

  // The user has said how many workers there are, or where, so they compute. Otherwise ggml's threads do, as a crew.
  const bool were_placed;

  Backend backend;
  Layouts layouts{backend};

 private:
  void announce();

  std::string isa_ = backend.info().isa;
  std::size_t worker_count_ = backend.info().workers.size();
  pid_t process_ = getpid();
  bool may_look_ahead_;
  int fast_worker_count_;
  bool is_verbose_;
  cpu_set_t affinity_{};
  std::atomic<bool> has_met_team_ = false;
  std::mutex mutex_;
  std::set<std::string> said_;
  Layouts::Summary news_{};
};

// To stderr, since llama.cpp hides ggml's log unless it is verbose.
void say(const std::string& message);
bool has_said_anything();

}  // namespace hostmoe::llama
