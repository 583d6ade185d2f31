#include <algorithm>
#include <forward_list>
#include <vector>

#include "sources/source.hpp"

namespace hostmoe::sources {
namespace {

struct Owner {
  std::shared_ptr<const void> source;
  std::forward_list<std::vector<float>> scales_and_biases;
};

}  // namespace

Experts map_experts(const Experts& source, std::span<const int> map) {
  const auto owner = std::make_shared<Owner>();
  owner->source = source.owner;
  const auto map_values = [&](std::span<const float> values) -> std::span<const float> {
    const std::size_t each = values.size() / source.count;
    std::vector<float>& mapped = owner->scales_and_biases.emplace_front();
    for (const int expert : map) std::ranges::copy(values.subspan(expert * each, each), std::back_inserter(mapped));
    return mapped;
  };
  const auto map_projection = [&](const Projection& projection, int rows, int columns) {
    return Projection{.format = projection.format,
                      .scales = map_values(projection.scales),
                      .bias = map_values(projection.bias),
                      .source = {source_of(projection, source.count, rows, columns)->mapped(map)}};
  };
  Experts experts = source;
  experts.count = static_cast<int>(map.size());
  if (source.activation.gated())
    experts.gate = map_projection(source.gate, source.intermediate_size, source.hidden_size);
  experts.up = map_projection(source.up, source.intermediate_size, source.hidden_size);
  experts.down = map_projection(source.down, source.hidden_size, source.intermediate_size);
  experts.owner = owner;
  return experts;
}

}  // namespace hostmoe::sources
