// The layer shapes of models that people run with their experts on the CPU.
#pragma once

#include <array>
#include <string_view>

#include "fixtures/synthetic.hpp"

namespace hostmoe::bench {

struct Preset {
  std::string_view name;
  fixtures::Shape shape;
  Format format = Format::q4_k;  // unless another is asked for
  Format down_format = format;   // differs where the intermediate size is no multiple of the format's block
};

// The first is the default. All are timed with SwiGLU, whatever the model's own activation.
inline constexpr std::array kPresets = {
    Preset{"qwen3-30b-a3b", {2048, 768, 128, 8}},
    Preset{"qwen3.5-35b-a3b", {2048, 512, 256, 8}},
    Preset{"qwen3.8-flash-next", {2560, 640, 512, 10}, Format::q4_k, Format::q5_1},
    Preset{"qwen3-235b-a22b", {4096, 1536, 128, 8}},
    Preset{"deepseek-v3", {7168, 2048, 256, 8}},
    Preset{"deepseek-v4-flash", {4096, 2048, 256, 6}, Format::mxfp4},
    Preset{"deepseek-v4.1-flash", {5120, 2304, 384, 6}, Format::mxfp4},
    Preset{"kimi-k2", {7168, 2048, 384, 8}},
    Preset{"kimi-k3", {3584, 3072, 896, 16}, Format::mxfp4},
    Preset{"glm-5", {6144, 2048, 256, 8}},
    Preset{"glm-4.5-air", {4096, 1408, 128, 8}, Format::q4_k, Format::q8_0},
    Preset{"minimax-m2.5", {3072, 1536, 256, 8}},
    Preset{"gpt-oss-20b", {2880, 2880, 32, 4}, Format::mxfp4},
    Preset{"gpt-oss-120b", {2880, 2880, 128, 4}, Format::mxfp4},
    Preset{"gemma-4-26b-a4b", {2816, 704, 128, 8}, Format::q4_k, Format::q8_0},
    Preset{"llama-4-scout", {5120, 8192, 16, 1}},
};

}  // namespace hostmoe::bench
