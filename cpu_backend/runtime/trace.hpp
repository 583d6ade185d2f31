// Records when jobs, phases and tiles run, while someone asks for that.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "cpu_backend/runtime/wait_point.hpp"

namespace hostmoe::runtime {

class Trace {
 public:
  // What a job has worked on. The trace shares the name, which may be any UTF-8, since its owner may go first.
  struct Subject {
    std::shared_ptr<const std::string> name;
    std::int64_t tokens;
  };

  // A track is a row of the picture. Each thread that runs tiles has one, and so has each of the two queues.
  explicit Trace(int threads) : tracks_(threads + 2) {}
  [[nodiscard]] int queue_track(bool background) const {
    return static_cast<int>(tracks_.size()) - (background ? 1 : 2);
  }

  // Drops what has been recorded.
  void start();

  // Returns it in the JSON of Chrome's trace events.
  std::string stop();

  [[nodiscard]] bool is_on() const { return is_on_.load(std::memory_order_relaxed); }

  // The span ends now. The name must be a literal that needs no escaping. With a subject, it becomes the category.
  void record(int track, const char* name, Clock::time_point start, Subject subject = {}) noexcept;

 private:
  struct Span {
    const char* name;
    Clock::time_point start;
    Clock::time_point end;
    Subject subject;
  };

  struct alignas(kContendedAlignment) Track {
    std::mutex mutex;  // Only starting and stopping ever contend for it.
    std::vector<Span> spans;
  };

  std::vector<Track> tracks_;
  std::atomic<bool> is_on_{false};
};

}  // namespace hostmoe::runtime
