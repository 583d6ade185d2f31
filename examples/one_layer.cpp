// Runs one token through the first MoE layer of a GGUF file, or through a tiny layer described in memory.
//   one_layer [MODEL.gguf]
#include <cstdint>
#include <exception>
#include <hostmoe/hostmoe.hpp>
#include <iostream>
#include <vector>

namespace {

hostmoe::Layer load_from_file(hostmoe::Backend& backend, const char* path) {
  const auto checkpoint = hostmoe::Checkpoint::open(path);
  const std::vector<int> layers = checkpoint.layers();
  return backend.load(checkpoint.experts(layers.empty() ? 0 : layers.front()));
}

hostmoe::Layer load_from_memory(hostmoe::Backend& backend) {
  constexpr int kExperts = 4;
  constexpr int kHidden = 64;
  constexpr int kIntermediate = 32;
  const std::vector<float> weights(std::size_t{kExperts} * kHidden * kIntermediate, 1.0F / kHidden);
  const hostmoe::Projection projection{.format = hostmoe::Format::f32, .data = std::as_bytes(std::span(weights))};
  return backend.load({.count = kExperts,
                       .hidden_size = kHidden,
                       .intermediate_size = kIntermediate,
                       .gate = projection,
                       .up = projection,
                       .down = projection});
}

}  // namespace

int main(int argc, char** argv) try {
  hostmoe::Backend backend;
  const hostmoe::Layer layer = argc > 1 ? load_from_file(backend, argv[1]) : load_from_memory(backend);

  const std::vector<float> hidden_state(layer.hidden_size(), 1.0F);
  const std::vector<std::int32_t> expert_ids = {0, 1};
  const std::vector<float> router_weights = {0.75F, 0.25F};
  std::vector<float> output(layer.hidden_size());

  hostmoe::Future done = layer.submit({.tokens = 1,
                                       .top_k = 2,
                                       .hidden_states = hidden_state.data(),
                                       .expert_ids = expert_ids.data(),
                                       .router_weights = router_weights.data(),
                                       .output = output.data()});
  done.wait();
  std::cout << "output[0] = " << output[0] << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
