#include "cpu_backend/moe/ahead/packed_router.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>

#include "sources/source.hpp"

namespace hostmoe::moe::ahead {
namespace {

using kernels::kPanelRows;

const kernels::FormatInfo& held_format() { return kernels::format_info(Format::q4_0); }

void round_router(const kernels::KernelTable& table, const sources::Source& source, int columns, std::byte* out) {
  const int expanded_columns = std::max(source.format.packed_columns(source.columns), columns);
  const topology::Pages panel(source.format.panel_bytes(expanded_columns), topology::PageSize::small);
  const topology::Pages expanded(sizeof(float) * kPanelRows * expanded_columns, topology::PageSize::small);
  auto* values = reinterpret_cast<float*>(expanded.data());
  sources::LoadBuffers buffers;
  for (int first = 0; first < source.rows; first += kPanelRows, out += held_format().panel_bytes(columns)) {
    source.load(table, {0, first, std::min(kPanelRows, source.rows - first)}, panel.data(), buffers);
    table.format(source.format.index).expand(panel.data(), expanded_columns, values, kPanelRows);
    table.round_weights(values, columns, Format::q4_0, out);
  }
}

}  // namespace

const kernels::InputCodec& PackedRouter::input(const kernels::KernelTable& table) {
  return *table.format(held_format().index).usual.input;
}

PackedRouter::PackedRouter(const kernels::KernelTable& table, const Experts& experts, std::span<const int> expert_map)
    : multiply_(table.format(held_format().index).usual.multiply),
      rows_(experts.router.count),
      columns_(held_format().packed_columns(experts.hidden_size)),
      panel_bytes_(held_format().panel_bytes(columns_)),
      weights_(panels() * panel_bytes_, topology::PageSize::small),
      scales_(experts.router.weights.scales.begin(), experts.router.weights.scales.end()),
      bias_(experts.router.weights.bias.begin(), experts.router.weights.bias.end()),
      score_bias_(experts.router.score_bias.begin(), experts.router.score_bias.end()),
      expert_of_row_(rows_, kElsewhere),
      scores_(std::size_t{kShortChunkTokens} * rows_),
      votes_(rows_),
      order_(rows_) {
  round_router(table, *sources::source_of(experts.router.weights, 1, rows_, experts.hidden_size), columns_,
               weights_.data());
  scales_.resize(rows_, scales_.empty() ? 1 : scales_.front());
  bias_.resize(rows_);
  for (int expert = experts.count - 1; expert >= 0; --expert)
    expert_of_row_[expert_map.empty() ? expert : expert_map[expert]] = expert;
}

void PackedRouter::score(int panel, std::span<const void* const> tokens) {
  alignas(kCacheLineBytes) std::array<float, std::size_t{kShortChunkTokens} * kernels::kSumsStride> sums;
  const std::byte* weights = weights_.data() + panel * panel_bytes_;
  multiply_({.weights = weights,
             .panel_bytes = panel_bytes_,
             .panels = 1,
             .columns = columns_,
             .inputs = tokens.data(),
             .tokens = static_cast<int>(tokens.size()),
             .sums = sums.data(),
             .upcoming = weights + panel_bytes_});
  for (std::size_t token = 0; token < tokens.size(); ++token) {
    for (int row = panel * kPanelRows; row < std::min(rows_, (panel + 1) * kPanelRows); ++row) {
      float score = sums[token * kernels::kSumsStride + row % kPanelRows] * scales_[row] + bias_[row];
      if (!score_bias_.empty()) score = 1 / (1 + std::exp(-score)) + score_bias_[row];
      scores_[token * rows_ + row] = std::isnan(score) ? std::numeric_limits<float>::lowest() : score;
    }
  }
}

Expectation PackedRouter::pick(int tokens, int top_k) {
  const auto best = [&](int count, const auto* values) {
    std::iota(order_.begin(), order_.end(), 0);
    const std::span<int> first = std::span(order_).first(std::min(count, rows_));
    std::ranges::partial_sort(order_, order_.begin() + std::ssize(first), std::greater<>(),
                              [&](int row) { return values[row]; });
    return first;
  };
  std::ranges::fill(votes_, 0);
  for (std::ptrdiff_t token = 0; token < tokens; ++token) {
    // A token's last pick is about half as likely to be right as its first.
    for (int vote = 2 * top_k; const int row : best(top_k, &scores_[token * rows_])) votes_[row] += vote--;
  }
  Expectation picked;
  for (const int row : best(std::min(tokens * top_k, Expectation::kMostExperts), votes_.data())) {
    if (votes_[row] > 0 && expert_of_row_[row] != kElsewhere) picked.add(expert_of_row_[row]);
  }
  return picked;
}

}  // namespace hostmoe::moe::ahead
