// What a shared library exports to take part in the comparison. native.py is the other side.
#pragma once

#include <cstddef>
#include <cstdint>

#define HOSTMOE_ENGINE_API extern "C" __attribute__((visibility("default")))

struct EngineMatrix {
  const std::byte* rows;
  std::size_t expert_stride;  // in bytes; experts may overlap
  float scale;                // multiplies all of it
};

struct EngineLayer {
  const char* format;
  const char* configuration;
  int hidden, intermediate, experts, top_k, threads;
  EngineMatrix gate, up, down;
};

struct EngineCall {
  int tokens;
  const float* hidden_states;
  const std::int32_t* expert_ids;
  const float* router_weights;
  float* output;
};

// A process holds one layer. Returns null, or why the engine cannot run it.
HOSTMOE_ENGINE_API const char* engine_load(const EngineLayer* layer);

// Not timed. The call's arrays stay where they are until the next; the ids change from one engine_run to the next.
HOSTMOE_ENGINE_API void engine_prepare(const EngineCall* call);

HOSTMOE_ENGINE_API void engine_run();

// Only scripts/bench-interfaces calls these two. The first comes before the load, and does what a program does once for
// all its layers. The second is not timed, and fills in the call's output if a run leaves that elsewhere.
HOSTMOE_ENGINE_API void engine_start();
HOSTMOE_ENGINE_API void engine_deliver();
