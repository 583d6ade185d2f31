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

// These formats' codes are large, and come with a scale for each row or matrix.
double weight_size(const kernels::FormatInfo& format, int columns) {
  const std::optional<Format> id = format.public_id();
  return id == Format::int8 || id == Format::fp8 || id == Format::nvfp4 ? 64 : 1 / std::sqrt(columns);
}

// Every `step`-th row that ends with the last.
template <class T>
std::vector<T> sampled(const std::vector<T>& array, std::size_t width, std::size_t step) {
  std::vector<T> rows;
  for (std::size_t first = (array.size() / width - 1) % step * width; first < array.size(); first += step * width) {
    rows.insert(rows.end(), &array[first], &array[first] + width);
  }
  return rows;
}

struct RandomProjection {
  std::vector<std::byte> rows;
  std::vector<float> scales;

  Projection draw(Format format, int experts, int row_count, int columns, Random& random) {
    const kernels::FormatInfo& info = kernels::format_info(format);
    const std::size_t all_rows = static_cast<std::size_t>(experts) * row_count;
    rows = random_rows(info, all_rows, columns, random);
    if (const double size = weight_size(info, columns); size > 1) {
      scales.resize(format == Format::nvfp4 ? experts : all_rows);
      for (float& scale : scales)
        scale = static_cast<float>(std::uniform_real_distribution(0.5, 1.5)(random) / size / std::sqrt(columns));
    }
    return {.format = format, .data = rows, .scales = scales};
  }
};

}  // namespace

std::vector<std::byte> random_rows(const kernels::FormatInfo& info, std::size_t rows, int columns, Random& random) {
  const std::size_t unit = info.row_bytes(info.row_multiple);
  const std::size_t row_size = info.row_bytes(columns);
  std::vector<std::byte> bytes(rows * row_size);

  // Drawing is slow, so the rows are put together from runs of a small pool.
  constexpr std::size_t kPoolBytes = 16384;
  constexpr std::size_t kRunBytes = 128;
  const std::size_t pool_units = kPoolBytes / unit;
  const std::size_t run_units = (kRunBytes + unit - 1) / unit;
  std::vector<std::byte> pool((pool_units + run_units) * unit);
  const std::size_t generations = unit < 16 ? 1 : 32;  // single floats would repeat
  for (std::size_t at = 0; at < pool.size(); at += unit) {
    const std::byte* parent = at / unit % generations != 0 ? &pool[at - unit] : nullptr;
    draw_unit(info, weight_size(info, columns), {&pool[at], unit}, parent, random);
  }
  for (std::size_t at = 0; at < bytes.size(); at += run_units * unit) {
    std::memcpy(&bytes[at], &pool[random() % pool_units * unit], std::min(run_units * unit, bytes.size() - at));
  }
  const std::size_t shared = info.panel_wide_bytes();
  for (std::size_t end = unit; shared > 0 && end <= bytes.size(); end += unit) {
    const std::size_t rows_above = (end - 1) / row_size % kernels::kPanelRows;
    std::memmove(&bytes[end - shared], &bytes[end - shared - rows_above * row_size], shared);
  }
  return bytes;
}

Experts random_experts(Shape shape, Formats formats, Random& random) {
  const auto drawn = std::make_shared<std::array<RandomProjection, 3>>();
  return {.count = shape.experts,
          .hidden_size = shape.hidden,
          .intermediate_size = shape.intermediate,
          .gate = (*drawn)[0].draw(formats.gate, shape.experts, shape.intermediate, shape.hidden, random),
          .up = (*drawn)[1].draw(formats.up, shape.experts, shape.intermediate, shape.hidden, random),
          .down = (*drawn)[2].draw(formats.down, shape.experts, shape.hidden, shape.intermediate, random),
          .owner = drawn};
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

std::vector<double> Workload::expected(const Experts& experts, int step) const {
  return reference_output(experts, sampled(hidden_states, shape.hidden, step), sampled(expert_ids, shape.top_k, step),
                          sampled(router_weights, shape.top_k, step));
}

double Workload::error(const Experts& experts, int step) const {
  return relative_error(sampled(output, shape.hidden, step), expected(experts, step));
}

}  // namespace hostmoe::bench
