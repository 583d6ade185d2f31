// One way to read a projection's rows, whether they lie in memory as they are or must be gathered from a checkpoint.
#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <vector>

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

// A strip is the rows that a load takes from a source at once. A transposed source gives whole cache lines from this
// many rows on, and the strip still fits L2.
inline constexpr int kStripRows = 64;

struct StripBuffers {
  std::byte* strip;                             // This has room for kStripRows rows.
  std::span<std::vector<std::byte>, 3> copies;  // A source may grow these.
};

using StripVisitor = std::function<void(int first_row, int count, Rows rows)>;

// The bytes of one expert's matrix: its codes, its scales and its zero points. The last two may be empty.
using Extents = std::array<std::span<const std::byte>, 3>;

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

  // Reads rows for a load. A file's come by system calls and not through its mapping where that is practical, so that a
  // file which shrinks meanwhile gives an Error and not a SIGBUS.
  virtual void read_strips(int expert, int first_row, int count, sources::StripBuffers buffers,
                           const sources::StripVisitor& visit) const;

  // These are empty if the rows are not in memory that could be paged.
  [[nodiscard]] virtual sources::Extents extents(int /*expert*/) const { return {}; }

  // Throws Error, naming the file, if one has changed since it was opened.
  virtual void check_unchanged() const {}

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
