#include "cpu_backend/moe/ahead/reader.hpp"

#include <algorithm>

namespace hostmoe::moe::ahead {

std::size_t Reader::step() {
  // So many take a microsecond where each core gets only 4 GB/s, and a call may have to wait that long.
  constexpr std::size_t kStepBytes = 4096;
  while (at_ == end_) {
    if (!begin_next_share()) return 0;
  }
  const std::size_t bytes = std::min({kStepBytes, end_ - at_, room_});
  room_ -= bytes;
  for (const std::size_t end = at_ + bytes; at_ < end;) {
    const std::size_t into_run = at_ % runs_.length;
    const std::size_t length = std::min(runs_.length - into_run, end - at_);
    const auto* first =
        reinterpret_cast<const volatile char*>(runs_.first + at_ / runs_.length * runs_.stride + into_run);
    for (std::size_t offset = 0; offset < length; offset += kCacheLineBytes) (void)first[offset];
    (void)first[length - 1];
    at_ += length;
  }
  return bytes;
}

// The shares are numbered by expert, then by projection, by worker, and last by codes or scales.
bool Reader::begin_next_share() {
  if (weights_ == nullptr) return false;
  std::size_t number = shares_begun_++;
  const auto next_digit = [&number](std::size_t base) { return std::exchange(number, number / base) % base; };
  const bool of_scales = next_digit(2) == 1;
  const int worker = workers_[next_digit(workers_.size())];
  const std::size_t projection = next_digit(weights_->projections().size());
  if (number >= expectation_.experts().size()) return false;
  at_ = end_ = 0;
  if (worker == runtime::kNobody) return true;
  const ZoneShare& share = zones_->shares[worker][projection];
  runs_ = runs_of(expectation_.experts()[number], weights_->projections()[projection], share, of_scales);
  at_ = runs_.length * runs_.count * share.share / share.shares;
  end_ = runs_.length * runs_.count * (share.share + 1) / share.shares;
  return true;
}

Reader::Runs Reader::runs_of(int expert, const HeldProjection& held, const ZoneShare& share, bool of_scales) const {
  const topology::RowRange rows = share.rows;
  if (held.store) {
    if (of_scales || rows.count == 0) return {};
    return {held.address({share.partition, expert, rows.first}),
            rows.count / kernels::kPanelRows * held.store->panel_bytes, 0, 1};
  }
  // A page that has to come from the disk would keep this worker from the call. If the expert's latest fetch had to
  // read it, it may still be on its way.
  const Pager* pager = weights_->pager();
  const int last = std::min(rows.end(), held.shape.rows) - 1;
  if (last < rows.first || pager->is_new(expert) || pager->was_read(expert) || pager->is_short_of_memory()) return {};
  const kernels::MatrixView& view = held.source->view(expert);
  if (!of_scales) return runs_in(view.codes, view.codes_of(rows.first), view.codes_of(last));
  return view.scales.bytes.empty() ? Runs{} : runs_in(view.scales, view.scales_of(rows.first), view.scales_of(last));
}

Reader::Runs Reader::runs_in(const kernels::Plane& plane, const std::byte* first_row, const std::byte* last_row) {
  const std::size_t left = plane.bytes.data() + plane.bytes.size() - first_row;
  const std::size_t length = std::min(left, last_row - first_row + plane.row_stride);
  if (plane.row_stride >= plane.column_stride) return {first_row, length, 0, 1};
  return {first_row, length, plane.column_stride, (left - length) / plane.column_stride + 1};
}

}  // namespace hostmoe::moe::ahead
