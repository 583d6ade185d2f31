#include <exception>
#include <string>

#include "bench/compare/contestant.hpp"

namespace {

std::unique_ptr<Contestant> contestant;

}  // namespace

const char* engine_load(const EngineLayer* layer) try {
  contestant = make_contestant(*layer);
  return nullptr;
} catch (const std::exception& error) {
  static const std::string cause = error.what();
  return cause.c_str();
}

void engine_prepare(const EngineCall* call) { contestant->prepare(*call); }

void engine_run() { contestant->run(); }

void engine_deliver() { contestant->deliver(); }
