#include "cpu_backend/moe/export/copy_job.hpp"

#include <algorithm>
#include <utility>

#include "base/errors.hpp"
#include "cpu_backend/moe/store/partition_tile.hpp"

namespace hostmoe::moe {
namespace {

void check_size(const MatrixCopy& copy, std::string_view name, std::span<std::byte> array, std::size_t bytes) {
  if (array.data() != nullptr ? array.size() == bytes : array.empty()) return;
  throw invalid_argument("the {} of expert {} take {} bytes, not {}", name, copy.expert, bytes,
                         array.data() != nullptr ? array.size() : 0);
}

}  // namespace

CopyJob::CopyJob(StoreHost& host, const LayerWeights& weights, std::span<const MatrixCopy> copies, bool background)
    : Job(background),
      partitions_(host.partitions()),
      workers_(host.pool().worker_count()),
      files_(weights.files()),
      bands_(partitions_.size()),
      buffers_(host.pool().max_threads()) {
  using kernels::kPanelRows;
  const Residency::View& view = view_.emplace(weights.residency());
  writers_.reserve(copies.size());
  for (const MatrixCopy& copy : copies) {
    view.require(copy.expert);
    experts_.push_back(copy.expert);
    const MatrixWriter& writer = writers_.emplace_back(host.kernels(), weights, copy);
    const CopyBytes bytes = writer.bytes();
    check_size(copy, "codes", copy.codes, bytes.codes);
    check_size(copy, "scales", copy.scales, bytes.scales);
    check_size(copy, "zero points", copy.zero_points, bytes.zero_points);
    for (std::size_t partition = 0; partition < bands_.size(); ++partition) {
      const topology::RowRange held = writer.shape().split[partition];
      const int end = std::min(held.end(), writer.rows().end());
      const int first = std::max(held.first, writer.rows().first / kPanelRows * kPanelRows);
      for (int row = first; row < end; row += sources::kLoadRows) {
        const int whole_panels = std::min(sources::kLoadRows, round_up(end - row, kPanelRows));
        bands_[partition].push_back({&writer, {row, std::min(whole_panels, writer.shape().rows - row)}});
      }
    }
  }
  files_.check(experts_, std::identity());
}

bool CopyJob::next_phase(runtime::Phase& phase) {
  if (has_begun_) files_.check(experts_, std::identity());
  phase = {.runs = workers_, .run_length = PartitionTile::kRunLength, .name = "copy"};
  return !std::exchange(has_begun_, true);
}

void CopyJob::run_tile(runtime::TileId id) {
  const PartitionTile tile(partitions_, id.index);
  const std::vector<Band>& bands = bands_[tile.partition()];
  tile.for_each_band(static_cast<int>(bands.size()), [&](int index) {
    between_steps(id.thread);
    bands[index].writer->write(tile.partition(), bands[index].rows, buffers_[id.thread]);
  });
}

}  // namespace hostmoe::moe
