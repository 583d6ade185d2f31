// A source is one projection of all experts, where the user or a checkpoint has it: a view of each expert's matrix.
// Loading packs it once. A layer in place packs it again in every call, a few rows at a time.
#pragma once

#include <array>
#include <cstddef>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "hostmoe/weights.hpp"
#include "kernels/planes/matrix_view.hpp"
#include "sources/extent.hpp"
#include "sources/nan_check.hpp"

namespace hostmoe {
namespace sources {

struct SourceMatrix {
  kernels::MatrixView view;
  Extents extents;
  int expert;  // Messages give this number, which an expert map does not change.
};

// How large all of a checkpoint's routed experts are.
struct ModelSize {
  int layers = 1;

  // Where the container does not tell these at a glance, they stay empty, and all layers are taken to be alike.
  std::map<Format, double> bytes{};
  double layer_bytes = 0;  // This is of the source's own layer.
};

// What a source knows of the checkpoint that it comes from.
struct SourceCheckpoint {
  std::shared_ptr<const void> owner;  // This keeps the files mapped.
  int layer;
  std::shared_ptr<const ModelSize> model{};
};

// Consecutive rows of one expert. To be packed, they must begin a panel.
struct RowSpan {
  int expert;
  int first;
  int count;
};

// A load packs so many rows at once. A transposed source gives whole cache lines from this many on, and they still fit
// in L2.
inline constexpr int kLoadRows = 64;

// One thread's room for copies of a matrix's three extents.
using LoadBuffers = std::array<std::vector<std::byte>, 3>;

}  // namespace sources

// Any number of threads may use it at once.
class detail::Source {
 public:
  // There is a matrix for each expert. They all have the same sizes and the same block format.
  Source(std::vector<sources::SourceMatrix> matrices, std::optional<sources::SourceCheckpoint> from);

  [[nodiscard]] const kernels::MatrixView& view(int expert) const { return matrices_[expert].view; }
  [[nodiscard]] const sources::Extents& extents(int expert) const { return matrices_[expert].extents; }

  // Expert i of the result is expert map[i] of this source.
  [[nodiscard]] std::shared_ptr<const Source> mapped(std::span<const int> map) const;

  // See MatrixView::pack. It allocates nothing, and throws Error for an FP8 weight that is NaN.
  const std::byte* pack(const kernels::KernelTable& table, sources::RowSpan span, std::byte* panels,
                        const std::byte* upcoming) const;

  // The same for a load. A file that shrinks meanwhile gives no SIGBUS, but may give zeros, so the load must check the
  // expert's files afterwards.
  void load(const kernels::KernelTable& table, sources::RowSpan span, std::byte* panels,
            sources::LoadBuffers& buffers) const;

  // Whether a kernel may read these rows where they lie. If not, `pack` has yet to search them for NaN.
  [[nodiscard]] bool is_checked(sources::RowSpan span) const {
    return nan_check_.has_passed(span.expert, span.first, span.count);
  }

  // Returns an expert's rows in the blocks of the format.
  [[nodiscard]] std::vector<std::byte> read(int expert) const;

  // Takes the expert's pages of any file out of the resident set.
  void release(int expert) const;

  const Format nominal_format;  // Users are told this one. It names only the kind of encoding.
  const kernels::FormatInfo& format;
  const int experts;
  const int rows;
  const int columns;
  const std::size_t row_size;
  const std::size_t panel_bytes;

  // Without a checkpoint the bytes are the caller's, who decides how long they last.
  const std::optional<sources::SourceCheckpoint> checkpoint;

 private:
  void refuse_nan(sources::RowSpan span, const std::byte* panels) const;

  std::vector<sources::SourceMatrix> matrices_;
  sources::NanCheck nan_check_;
};

namespace sources {

using detail::Source;

// Returns the projection's source, or makes one over its data. The sizes must have been checked, and the projection may
// not come from packed Matrices.
std::shared_ptr<const Source> source_of(const Projection& projection, int experts, int rows, int columns);

// Applies LayerOptions::expert_map: expert i of the result is expert map[i] of `source`, whose weights it does not
// copy.
Experts map_experts(const Experts& source, std::span<const int> map);

}  // namespace sources
}  // namespace hostmoe
