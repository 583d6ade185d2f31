// The source behind Matrices::projection: rows that are packed already, and that layers borrow instead of copying.
#pragma once

#include <memory>

#include "cpu_backend/moe/packed_layer.hpp"
#include "kernels/row_source.hpp"

namespace hostmoe::moe {

class PackedRows final : public kernels::RowSource {
 public:
  PackedRows(std::weak_ptr<const Engine> packer, Format source_format, std::unique_ptr<const PackedLayer> product)
      : RowSource(product->up.format->public_id().value_or(source_format), *product->up.format, product->experts,
                  product->intermediate_size, product->hidden_size),
        engine(std::move(packer)),
        packed(std::move(product)) {}

  // Null for a projection of any other kind.
  static const PackedRows* of(const Projection& projection) {
    return dynamic_cast<const PackedRows*>(projection.source.get());
  }

  [[nodiscard]] kernels::Rows read(int expert, int first_row, int count, std::byte* buffer) const override {
    for (int row = 0; row < count; ++row) packed->up.copy_row(expert, first_row + row, buffer + row * row_size);
    return {buffer, row_size};
  }

  [[nodiscard]] const std::byte* address(int expert, int row) const override {
    return packed->up.panel(packed->up.partition_of(row), expert, row);
  }

  const std::weak_ptr<const Engine> engine;
  const std::unique_ptr<const PackedLayer> packed;
};

}  // namespace hostmoe::moe
