// Offers a backend's counters and its trace as named pipes in the folder that HOSTMOE_WATCH names, so that they can be
// read from outside any runtime. A pipe's thread sleeps in open() until someone reads, and so costs nothing meanwhile.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <thread>

#include "cpu_backend/moe/engine.hpp"

namespace hostmoe {

class Watch {
 public:
  // Returns null unless the variable is set. Throws Error if the pipes cannot be made.
  static std::unique_ptr<Watch> if_asked_for(moe::Engine& engine);

  Watch(moe::Engine& engine, const std::filesystem::path& folder, const std::string& suffix);

 private:
  // Each reader gets what `answer` then returns.
  class Pipe {
   public:
    Pipe(std::filesystem::path path, std::function<std::string()> answer);
    Pipe(const Pipe&) = delete;
    Pipe& operator=(const Pipe&) = delete;
    ~Pipe();

   private:
    [[nodiscard]] bool renew() const;
    void serve() const;

    std::filesystem::path path_;
    std::function<std::string()> answer_;
    std::thread thread_;
  };

  Pipe counters_;
  Pipe trace_;
};

}  // namespace hostmoe
