// A model as wide and as deep as DeepSeek-V3, captured as a runtime does that breaks its prefill graphs at each
// attention: one graph for each layer and each batch size. The experts are tiny, and large arrays are never touched.
#pragma once

#include <vector>

#include "fixtures/gpu.hpp"
#include "fixtures/synthetic.hpp"
#include "hostmoe/backend.hpp"

namespace hostmoe::bench {

class PrefillGraphs {
 public:
  static constexpr int kLayers = 58;
  static constexpr int kMostTokens = 8192;
  static constexpr fixtures::Shape kShape{7168, 32, 1, 1};

  // These are 58 sizes, in ascending order, with steps that widen as SGLang's do.
  static std::vector<int> sizes() {
    std::vector<int> all = {4};
    for (const auto& [step, last] :
         {std::pair(4, 32), {16, 256}, {32, 512}, {64, 1024}, {256, 4096}, {512, kMostTokens}}) {
      while (all.back() < last) all.push_back(all.back() + step);
    }
    return all;
  }

  PrefillGraphs(fixtures::Gpu& gpu, Backend& backend) : stream(gpu.new_stream()), gpu_(gpu) {
    fixtures::Random random(1);
    for (int layer = 0; layer < kLayers; ++layer) {
      layers.push_back(
          backend.load(fixtures::random_experts(kShape, {Format::q8_0, Format::q8_0, Format::q8_0}, random)));
    }
    const std::size_t row_bytes = sizeof(std::uint16_t) * kShape.hidden;
    batch_ = {0,
              kShape.top_k,
              {gpu.allocate(kMostTokens * row_bytes), DType::bf16},
              {gpu.allocate(kMostTokens * sizeof(std::int32_t)), DType::i32},
              {gpu.allocate(kMostTokens * sizeof(float)), DType::f32},
              {gpu.allocate(kMostTokens * row_bytes), DType::bf16}};
  }

  // The arrays are device memory.
  [[nodiscard]] Batch batch(int tokens) const {
    Batch sized = batch_;
    sized.tokens = tokens;
    return sized;
  }

  void upload(const void* to, const auto& values) const {
    gpu_.copy(stream, const_cast<void*>(to), values.data(), values.size() * sizeof(values[0]));
    gpu_.synchronize(stream);
  }

  void capture_each_layer(int tokens) {
    for (const Layer& layer : layers) prefill.push_back(gpu_.capture(stream, [&] { enqueue(layer, tokens); }));
  }

  [[nodiscard]] fixtures::Gpu::Graph capture_decode() const {
    return gpu_.capture(stream, [&] {
      for (const Layer& layer : layers) enqueue(layer, 1);
    });
  }

  Stream stream;
  std::vector<Layer> layers;
  std::vector<fixtures::Gpu::Graph> prefill;

 private:
  void enqueue(const Layer& layer, int tokens) const {
    layer.enqueue(batch(tokens), stream);
    layer.join(stream);
  }

  fixtures::Gpu& gpu_;
  Batch batch_;
};

}  // namespace hostmoe::bench
