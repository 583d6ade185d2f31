// One way to read a projection's rows, whether they lie in memory as they are or must be gathered from a checkpoint.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "hostmoe/weights.hpp"
#include "kernels/registry.hpp"
#include "sources/planes.hpp"

namespace hostmoe {
namespace moe {
class SharedStore;
}

namespace sources {

// Consecutive rows of one expert. To be packed, they must begin a panel.
struct RowRun {
  int expert;
  int first;
  int count;
};

struct PlainRow {
  const std::byte* codes;
  const std::byte* scales = nullptr;
};

// A load packs so many rows at once. A transposed source gives whole cache lines from this many on, and they still fit
// L2.
inline constexpr int kLoadRows = 64;

// A source may grow these, and copy a file's bytes into them.
using LoadBuffers = std::array<std::vector<std::byte>, 3>;

// The bytes of one expert's matrix: its codes, its scales and its zero points. The last two may be empty.
using Extents = std::array<std::span<const std::byte>, 3>;

// A file that some rows lie in. This is valid for as long as their source lives.
struct SourceFile {
  const void* identity;
  std::function<void()> check_unchanged;  // As in RowSource, but for this file alone.

  // Once this has been called, a page that `pack` or a kernel cannot read fails the check, and does not end the
  // process.
  void (*survive_faults)();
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
        row_size(format.row_bytes(columns)),
        panel_bytes(format.panel_bytes(columns)) {}
  RowSource(const RowSource&) = delete;
  RowSource& operator=(const RowSource&) = delete;
  virtual ~RowSource() = default;

  // Writes the rows as packed panels, and allocates nothing. `upcoming` is the `address` of the rows that the thread
  // reads next. It prefetches some of them, and returns where the kernel that follows should go on. It throws Error for
  // an FP8 weight that is NaN.
  virtual const std::byte* pack(const kernels::KernelTable& table, sources::RowRun run, std::byte* panels,
                                const std::byte* upcoming) const = 0;

  // The same for a load. A file that shrinks meanwhile gives no SIGBUS, but may give zeros, so the load must check the
  // expert's files afterwards.
  virtual void load(const kernels::KernelTable& table, sources::RowRun run, std::byte* panels,
                    sources::LoadBuffers& /*buffers*/) const {
    pack(table, run, panels, address(run.expert, std::min(run.first + run.count, rows - 1)));
  }

  // Packs only the scales of a whole panel, and returns its codes, if a kernel can read those where they lie.
  [[nodiscard]] virtual std::optional<kernels::LooseRows> pack_scales(const kernels::KernelTable& /*table*/,
                                                                      int /*expert*/, int /*first_row*/,
                                                                      std::byte* /*panel*/) const {
    return {};
  }

  // Whether a kernel may read these rows where they lie. If not, `pack` has yet to look at them.
  [[nodiscard]] virtual bool is_checked(sources::RowRun /*run*/) const { return true; }

  // If it is, each cache line has a part of many rows, and `pack` should be given many at once.
  [[nodiscard]] virtual bool is_transposed() const { return false; }

  // Returns the rows in the blocks of the format.
  [[nodiscard]] virtual std::vector<std::byte> read(sources::RowRun run) const;

  // If the weights came as planes and not as blocks, this has an entry for each expert.
  [[nodiscard]] virtual std::vector<sources::Planes> planes() const { return {}; }

  // Whether the rows stay valid for as long as this object lives.
  [[nodiscard]] virtual bool owns_bytes() const { return false; }

  // Where a row is, if it lies just as Layer::write_experts gives it.
  [[nodiscard]] virtual std::optional<sources::PlainRow> plain_row(int /*expert*/, int /*row*/) const { return {}; }

  // These are empty if the rows are not in memory that could be paged.
  [[nodiscard]] virtual sources::Extents extents(int /*expert*/) const { return {}; }

  // Which layer of a checkpoint the rows belong to, if they come from one.
  [[nodiscard]] virtual std::optional<int> layer() const { return {}; }

  // Throws Error, naming the file, if one has changed since it was opened.
  virtual void check_unchanged() const {}

  // The files that the expert's extents lie in. One may be listed more than once.
  [[nodiscard]] virtual std::vector<sources::SourceFile> files(int /*expert*/) const { return {}; }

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
  const std::size_t panel_bytes;
};

namespace sources {

using detail::RowSource;

// Rows in the blocks of their format, as RowSource::pack takes them.
struct Rows {
  const std::byte* first;
  std::size_t stride;
  int count;
};

// What the packer of one panel should prefetch if the next one's rows span so many bytes.
inline kernels::Upcoming share_of_packer(const std::byte* upcoming, std::size_t span, std::size_t panel_bytes) {
  return {upcoming, span - std::min(span, kernels::cached_prefetch_bytes(panel_bytes))};
}

// Does RowSource::pack's work for rows that need only be interleaved.
const std::byte* pack_rows(const RowSource& source, const kernels::KernelTable& table, Rows rows, std::byte* panels,
                           const std::byte* upcoming);

// The projection's source, or one over its data. The sizes must have been checked.
std::shared_ptr<const RowSource> rows_of(const Projection& projection, int experts, int rows, int columns);

}  // namespace sources
}  // namespace hostmoe
