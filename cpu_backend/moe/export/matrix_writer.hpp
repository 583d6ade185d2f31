// Writes one of a layer's matrices, or a shard of it, into the caller's memory, in the encoding of its checkpoint. If
// the layer has a source that lies just so, it is copied. Otherwise the matrix is unpacked panel by panel.
#pragma once

#include <optional>
#include <vector>

#include "cpu_backend/moe/store/layer_weights.hpp"
#include "hostmoe/matrix_copy.hpp"

namespace hostmoe::moe {

class MatrixWriter {
 public:
  // What one thread works in.
  struct Buffers {
    std::vector<std::byte> panels;
    std::vector<std::byte> narrowed;
    std::vector<std::byte> rows;
    std::vector<std::byte> gathered;
    std::vector<std::byte> converted;
  };

  // Throws Error for a copy that cannot be made. It looks neither at the copy's arrays nor at who holds the expert.
  MatrixWriter(const kernels::KernelTable& table, const LayerWeights& weights, const MatrixCopy& copy);

  [[nodiscard]] CopyBytes bytes() const;
  [[nodiscard]] const StoredShape& shape() const { return held_.shape; }
  [[nodiscard]] const std::optional<kernels::Encoding>& planes() const { return planes_; }
  [[nodiscard]] topology::RowRange rows() const { return rows_; }

  // Writes those of these rows that are in the shard. They must begin a panel, and lie in that partition.
  void write(int partition, topology::RowRange band, Buffers& buffers) const;

 private:
  [[nodiscard]] std::size_t code_bytes(int columns) const;
  [[nodiscard]] int groups() const;
  [[nodiscard]] topology::RowRange in_shard(topology::RowRange band) const;
  void check_shard() const;
  void copy_rows(const kernels::MatrixView& matrix, topology::RowRange rows) const;
  void write_codes(const std::byte* panel, int first_row, Buffers& buffers) const;
  void write_groups(const std::byte* panel, int first_row, Buffers& buffers) const;
  void write_gathered(const std::byte* gathered, int width, int first_row, std::span<std::byte> out,
                      Buffers& buffers) const;
  void write_product_scales(topology::RowRange band) const;

  const kernels::KernelTable& table_;
  MatrixCopy copy_;
  const HeldProjection& held_;
  const kernels::FormatInfo& format_;        // Widened panels are first narrowed to this.
  std::optional<kernels::Encoding> planes_;  // This is empty for a matrix that is written in blocks.
  kernels::ScaleType scale_type_;
  topology::RowRange rows_;
  topology::RowRange columns_;
};

}  // namespace hostmoe::moe
