#include "bench/synthetic.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>

#include "bench/reference.hpp"
#include "kernels/registry.hpp"

namespace hostmoe::bench {
namespace {

// Draws bytes until they decode to weights of about the wanted size and no large mean. It needs only the decoder, so it
// serves any format. Few draws fit a format with two scales, so half the byte pairs may come from a `parent` that did.
void draw_unit(const kernels::FormatInfo& format, double size, std::span<std::byte> unit, const std::byte* parent,
               Random& random) {
  std::vector<float> values(format.row_multiple);
  const auto count = static_cast<double>(values.size());
  while (true) {
    for (std::size_t at = 0; at < unit.size(); at += 2) {
      const std::uint64_t bits = random();
      const void* from = parent != nullptr && bits >> 63U != 0 ? static_cast<const void*>(parent + at) : &bits;
      std::memcpy(&unit[at], from, std::min<std::size_t>(2, unit.size() - at));
    }
    format.decode_row(unit.data(), format.row_multiple, values.data());
    const double rms = std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0) / count);
    const double mean = std::accumulate(values.begin(), values.end(), 0.0) / count;
    if (rms > size / 3 && rms < size * 2 && std::abs(mean) <= 3 * rms / std::sqrt(count)) return;
  }
}

}  // namespace

std::vector<std::byte> random_rows(Format format, std::size_t rows, int columns, Random& random) {
  const kernels::FormatInfo& info = kernels::format_info(format);
  const std::size_t unit = row_bytes(format, info.row_multiple);
  std::vector<std::byte> bytes(rows * row_bytes(format, columns));

  // Drawing is slow, so the rows are put together from runs of a small pool.
  constexpr std::size_t kPoolBytes = 16384;
  constexpr std::size_t kRunBytes = 128;
  const std::size_t pool_units = kPoolBytes / unit;
  const std::size_t run_units = (kRunBytes + unit - 1) / unit;
  std::vector<std::byte> pool((pool_units + run_units) * unit);
  const std::size_t generations = unit < 16 ? 1 : 32;  // single floats would repeat
  for (std::size_t at = 0; at < pool.size(); at += unit) {
    const std::byte* parent = at / unit % generations != 0 ? &pool[at - unit] : nullptr;
    draw_unit(info, 1 / std::sqrt(columns), {&pool[at], unit}, parent, random);
  }
  for (std::size_t at = 0; at < bytes.size(); at += run_units * unit) {
    std::memcpy(&bytes[at], &pool[random() % pool_units * unit], std::min(run_units * unit, bytes.size() - at));
  }
  return bytes;
}

Experts random_experts(Shape shape, Formats formats, Random& random) {
  const auto count = static_cast<std::size_t>(shape.experts);
  auto bytes = std::make_shared<std::array<std::vector<std::byte>, 3>>();
  (*bytes)[0] = random_rows(formats.gate, count * shape.intermediate, shape.hidden, random);
  (*bytes)[1] = random_rows(formats.up, count * shape.intermediate, shape.hidden, random);
  (*bytes)[2] = random_rows(formats.down, count * shape.hidden, shape.intermediate, random);
  return {.count = shape.experts,
          .hidden_size = shape.hidden,
          .intermediate_size = shape.intermediate,
          .gate = {formats.gate, (*bytes)[0]},
          .up = {formats.up, (*bytes)[1]},
          .down = {formats.down, (*bytes)[2]},
          .owner = bytes};
}

Workload::Workload(Shape layer_shape, int token_count, Random& random)
    : shape(layer_shape),
      tokens(token_count),
      hidden_states(static_cast<std::size_t>(tokens) * shape.hidden),
      expert_ids(static_cast<std::size_t>(tokens) * shape.top_k),
      router_weights(expert_ids.size()),
      output(hidden_states.size(), std::numeric_limits<float>::quiet_NaN()) {
  std::normal_distribution<float> normal;
  std::uniform_real_distribution<float> share(0.2F, 1.8F);
  for (float& value : hidden_states) value = normal(random);
  for (float& weight : router_weights) weight = share(random) / static_cast<float>(shape.top_k);
  reroute(random);
}

void Workload::reroute(Random& random) {
  std::vector<std::int32_t> order(shape.experts);
  std::iota(order.begin(), order.end(), 0);
  for (std::size_t index = 0; index < expert_ids.size(); ++index) {
    const std::size_t slot = index % shape.top_k;
    std::swap(order[slot], order[slot + random() % (order.size() - slot)]);
    expert_ids[index] = order[slot];
  }
}

int Workload::active_experts() const {
  std::vector<bool> active(shape.experts);
  for (const std::int32_t expert : expert_ids) active[expert] = true;
  return static_cast<int>(std::count(active.begin(), active.end(), true));
}

Batch Workload::batch() {
  return {.tokens = tokens,
          .top_k = shape.top_k,
          .hidden_states = hidden_states.data(),
          .expert_ids = expert_ids.data(),
          .router_weights = router_weights.data(),
          .output = output.data()};
}

double Workload::error(const Experts& experts, int step) const {
  std::vector<float> actual;
  std::vector<double> expected;
  for (std::ptrdiff_t token = tokens - 1; token >= 0; token -= step) {
    const auto row = [token](const auto& array, int width) { return std::span(array).subspan(token * width, width); };
    const std::vector<double> truth = reference_output(experts, row(hidden_states, shape.hidden),
                                                       row(expert_ids, shape.top_k), row(router_weights, shape.top_k));
    expected.insert(expected.end(), truth.begin(), truth.end());
    const auto computed = row(output, shape.hidden);
    actual.insert(actual.end(), computed.begin(), computed.end());
  }
  return relative_error(actual, expected);
}

}  // namespace hostmoe::bench
