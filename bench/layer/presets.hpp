// The shapes of models that people run with their experts on the CPU.
#pragma once

#include <array>
#include <string_view>

#include "fixtures/synthetic.hpp"

namespace hostmoe::bench {

// What `hostmoe plan` needs beyond one layer.
struct WholeModel {
  int expert_layers;
  double other_billions;  // It has about so many weights beside its routed experts and any tables of n-grams.

  // These are the three figures of checkpoint::ContextCost.
  double context_bytes;
  double windowed_bytes = 0;
  int window = 0;
};

struct Preset {
  std::string_view name;
  fixtures::Shape shape;
  WholeModel whole;
  Format format = Format::q4_k;  // unless another is asked for
  Format down_format = format;   // differs where the intermediate size is no multiple of the format's block
};

// The first is the default. All are timed with SwiGLU, whatever the model's own activation.
inline constexpr std::array kPresets = {
    Preset{"qwen3-30b-a3b", {2048, 768, 128, 8}, {48, 1.5, 98304}},
    Preset{"qwen3.5-35b-a3b", {2048, 512, 256, 8}, {40, 2.5, 20480}},
    Preset{"qwen3.8-flash-next", {2560, 640, 512, 10}, {48, 4.2, 24576}, Format::q4_k, Format::q5_1},
    Preset{"qwen3-235b-a22b", {4096, 1536, 128, 8}, {94, 8.0, 192512}},
    Preset{"deepseek-v3", {7168, 2048, 256, 8}, {58, 17.1, 70272}},
    Preset{"deepseek-v4-flash", {4096, 2048, 256, 6}, {43, 7.3, 5304, 44032, 128}, Format::mxfp4},
    Preset{"deepseek-v4.1-flash", {5120, 2304, 384, 6}, {40, 8.4, 890}, Format::mxfp4},
    Preset{"kimi-k2", {7168, 2048, 384, 8}, {60, 11.7, 70272}},
    Preset{"kimi-k3", {3584, 3072, 896, 16}, {92, 57, 27648}, Format::mxfp4},
    Preset{"glm-5", {6144, 2048, 256, 8}, {75, 19.1, 109824}},
    Preset{"glm-4.5-air", {4096, 1408, 128, 8}, {45, 7.2, 188416}, Format::q4_k, Format::q8_0},
    Preset{"minimax-m2.5", {3072, 1536, 256, 8}, {62, 4.0, 253952}},
    Preset{"gpt-oss-20b", {2880, 2880, 32, 4}, {24, 1.8, 24576, 24576, 128}, Format::mxfp4},
    Preset{"gpt-oss-120b", {2880, 2880, 128, 4}, {36, 2.1, 36864, 36864, 128}, Format::mxfp4},
    Preset{"gemma-4-26b-a4b", {2816, 704, 128, 8}, {30, 2.4, 20480, 204800, 1024}, Format::q4_k, Format::q8_0},
    Preset{"llama-4-scout", {5120, 8192, 16, 1}, {48, 11.1, 49152, 147456, 8192}},
};

}  // namespace hostmoe::bench
