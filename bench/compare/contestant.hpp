// What our own engines define. exports.cpp puts it behind engine.hpp.
#pragma once

#include <memory>

#include "bench/compare/engine.hpp"

class Contestant {
 public:
  Contestant() = default;
  Contestant(const Contestant&) = delete;
  Contestant& operator=(const Contestant&) = delete;
  virtual ~Contestant() = default;

  virtual void prepare(const EngineCall& call) = 0;
  virtual void run() = 0;
  virtual void deliver() {}
};

// Throws, with the reason, if the engine cannot run the layer.
std::unique_ptr<Contestant> make_contestant(const EngineLayer& layer);
