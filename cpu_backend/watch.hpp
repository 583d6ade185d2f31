// Offers a backend's counters and its trace as files in the folder that HOSTMOE_WATCH names, so that they can be read
// from outside any runtime. Each file has a thread that sleeps until someone opens it, and so costs nothing meanwhile.
#pragma once

#include <atomic>
#include <filesystem>
#include <functional>
#include <future>
#include <memory>
#include <string>
#include <thread>

#include "cpu_backend/moe/engine.hpp"

namespace hostmoe {

class Watch {
 public:
  // Returns null unless the variable is set. Throws Error if the files cannot be made.
  static std::unique_ptr<Watch> if_asked_for(moe::Engine& engine);

  // `backend` counts those of this process, from 0.
  Watch(moe::Engine& engine, const std::filesystem::path& folder, int backend);

 private:
  // A file that is filled, with what `answer` returns, at the moment when someone opens it.
  class Offer {
   public:
    Offer(std::filesystem::path path, std::filesystem::perms permissions, std::function<std::string(Offer&)> answer);
    Offer(const Offer&) = delete;
    Offer& operator=(const Offer&) = delete;
    ~Offer();

    // An answer that takes time uses these, so that it does not hold up the backend's shutdown.
    [[nodiscard]] bool is_ending() const { return is_ending_.load(); }
    void sleep_unless_ending(std::chrono::seconds time);

   private:
    void serve(std::promise<void>& started);

    runtime::WaitPoint ending_;
    std::atomic<bool> is_ending_{false};
    std::filesystem::path path_;
    std::filesystem::perms permissions_;
    std::function<std::string(Offer&)> answer_;
    std::thread thread_;
  };

  static std::string trace_a_second(runtime::Trace& trace, Offer& offer);

  Offer counters_;
  Offer metrics_;
  Offer trace_;
};

}  // namespace hostmoe
