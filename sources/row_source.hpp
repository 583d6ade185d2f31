// One way to read a projection's rows, whether they lie in memory as they are or must be gathered from a checkpoint.
#pragma once

#include <cstddef>
#include <memory>

#include "hostmoe/weights.hpp"
#include "kernels/registry.hpp"

namespace hostmoe {
namespace moe {
class SharedStore;
}

namespace sources {

struct Rows {
  const std::byte* data;
  std::size_t stride;

  [[nodiscard]] const std::byte* operator[](int row) const { return data + row * stride; }
};

}  // namespace sources

// Any number of threads may use it at once.
class detail::RowSource {
 public:
  RowSource(Format nominal, const kernels::FormatInfo& row_format, int expert_count, int row_count, int column_count)
      : nominal_format(nominal),
        format(row_format),
        experts(expert_count),
        rows(row_count),
        columns(column_count),
        row_size(format.row_bytes(columns)) {}
  RowSource(const RowSource&) = delete;
  RowSource& operator=(const RowSource&) = delete;
  virtual ~RowSource() = default;

  // The rows where they lie, or else put together in `buffer`, which has room for them. It allocates nothing.
  [[nodiscard]] virtual sources::Rows read(int expert, int first_row, int count, std::byte* buffer) const = 0;

  // Where reading that row will begin, for prefetching.
  [[nodiscard]] virtual const std::byte* address(int expert, int row) const = 0;

  // Takes the expert's pages of a mapped file out of the resident set.
  virtual void release(int /*expert*/) const {}

  // The store that holds these rows if a backend has packed them already, and otherwise null.
  [[nodiscard]] virtual std::shared_ptr<const moe::SharedStore> shared_store() const { return nullptr; }

  const Format nominal_format;  // what users are told
  const kernels::FormatInfo& format;
  const int experts;
  const int rows;
  const int columns;
  const std::size_t row_size;
};

namespace sources {

using detail::RowSource;

// The projection's source, or one over its data. The sizes must have been checked.
std::shared_ptr<const RowSource> rows_of(const Projection& projection, int experts, int rows, int columns);

}  // namespace sources
}  // namespace hostmoe
