// One projection as a layer holds it: in a store, or in place in its source.
#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <vector>

#include "cpu_backend/moe/store/store.hpp"
#include "sources/source.hpp"

namespace hostmoe::moe {

struct HeldProjection {
  StoredShape shape;

  // This is null if the weights stay in place.
  std::shared_ptr<const Store> store{};

  // This is null unless they do.
  std::shared_ptr<const sources::Source> source{};

  // A source from which experts are loaded later must agree with the first in these.
  const kernels::FormatInfo* source_format = nullptr;
  std::optional<int> source_layer{};

  // Each of these is empty if the projection has none. The last two are [expert][padded rows].
  std::vector<float> expert_scales{};
  std::vector<float> row_scales{};
  std::vector<float> bias{};

  // The format in which the weights are given back.
  [[nodiscard]] const kernels::FormatInfo& narrow_format() const {
    return store ? store->narrow_format() : source->format;
  }

  // Finds a row in row_scales or bias, or returns null if that is empty.
  [[nodiscard]] const float* at(const std::vector<float>& values, int expert, int row) const {
    return values.empty() ? nullptr : &values[std::size_t{1} * expert * shape.padded_rows() + row];
  }

  // The memory that multiplying by the panel will touch first, for prefetching.
  [[nodiscard]] const std::byte* address(PanelId panel) const {
    return store ? store->locate(panel) : source->view(panel.expert).codes_of(std::min(panel.row, shape.rows - 1));
  }
};

}  // namespace hostmoe::moe
