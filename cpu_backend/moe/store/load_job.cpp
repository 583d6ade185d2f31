#include "cpu_backend/moe/store/load_job.hpp"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "cpu_backend/moe/store/packed_store.hpp"
#include "cpu_backend/runtime/job.hpp"
#include "kernels/rounding.hpp"

namespace hostmoe::moe {
namespace {

using kernels::kPanelRows;
using sources::kStripRows;

// A band of rows fills about one huge page, so that few threads fault on the same one.
constexpr std::size_t kLoadBandBytes = std::size_t{2} << 20;

// A job ends with workers idle for half a band, which is 3% of it at this size.
constexpr std::size_t kLoadJobBytesPerWorker = 16 * kLoadBandBytes;

// A job's bands are shared out among so many tiles for each worker. That is more than there usually are bands.
constexpr int kLoadRunLength = 64;

// Every expert is cut into the same bands.
struct LoadBand {
  const PackingOrder* order;
  topology::RowRange rows;
};

std::vector<LoadBand> bands_of_an_expert(std::span<const PackingOrder> orders, int partition) {
  std::vector<LoadBand> bands;
  for (const PackingOrder& order : orders) {
    const StoredShape& shape = order.store->shape;
    const int end = std::min(shape.split[partition].end(), shape.rows);
    const int height =
        round_up(static_cast<int>(divide_up(kLoadBandBytes, shape.panel_bytes())) * kPanelRows, kStripRows);
    for (int row = shape.split[partition].first; row < end; row += height) {
      bands.push_back({&order, {row, std::min(height, end - row)}});
    }
  }
  return bands;
}

// Packs some experts in one phase.
class LoadJob final : public runtime::Job {
 public:
  LoadJob(StoreHost& host, std::span<const PackingOrder> orders)
      : table_(host.kernels()),
        pool_(host.pool()),
        partitions_(host.partitions()),
        orders_(orders),
        copies_(pool_.max_threads()) {
    for (int partition = 0; partition < std::ssize(partitions_); ++partition) {
      bands_.push_back(bands_of_an_expert(orders, partition));
    }
    for (const PackingOrder& order : orders) {
      strip_bytes_ = std::max(strip_bytes_, kStripRows * order.source->row_size);
      panel_bytes_ = std::max(panel_bytes_, order.source->format.panel_bytes(order.store->shape.padded_columns()));
    }
    scratch_ = topology::Pages(pool_.max_threads() * (strip_bytes_ + panel_bytes_), host.page_size());
  }

  void run(std::span<const int> experts) {
    experts_ = experts;
    has_begun_ = false;
    pool_.run(*this);
    rethrow();
    for (const PackingOrder& order : orders_) {
      order.source->check_unchanged();
      for (const int expert : experts) order.source->release(expert);
    }
  }

 private:
  bool next_phase(runtime::Phase& phase) override {
    // Where the system refuses to bind memory, a page goes to the node of the thread that first writes it.
    phase = {.runs = pool_.worker_count(), .run_length = kLoadRunLength, .local_only = true};
    return !std::exchange(has_begun_, true);
  }

  void run_tile(runtime::TileId id) override {
    const int experts = static_cast<int>(experts_.size());
    int partition = 0;
    int tile = id.index;
    const auto tiles = [&] { return partitions_[partition].workers * kLoadRunLength; };
    for (; tile >= tiles(); ++partition) tile -= tiles();
    const std::vector<LoadBand>& bands = bands_[partition];
    const int each = static_cast<int>(bands.size());
    const auto start = [&](int share) { return topology::share_start(share, tiles(), each * experts); };
    for (int index = start(tile); index < start(tile + 1); ++index) {
      pack_band(bands[index % each], partition, experts_[index / each], id.thread);
    }
  }

  void pack_band(const LoadBand& band, int partition, int expert, int thread) {
    const PackingOrder& order = *band.order;
    std::byte* buffer = scratch_.data() + thread * (strip_bytes_ + panel_bytes_);
    const auto pack_strip = [&](int first, int count, sources::Rows strip) {
      for (int row = 0; row < count; row += kPanelRows) {
        write_panel(order, {strip[row], strip.stride}, std::min(kPanelRows, count - row), buffer + strip_bytes_,
                    order.store->locate({partition, expert, first + row}));
      }
    };
    order.source->read_strips(expert, band.rows.first, band.rows.count, {buffer, copies_[thread]}, pack_strip);
  }

  // Rows that change their format are first packed into `spare`, since the conversions work on panels.
  void write_panel(const PackingOrder& order, sources::Rows rows, int count, std::byte* spare, std::byte* panel) const {
    const StoredShape& shape = order.store->shape;
    const kernels::FormatInfo& from = order.source->format;
    const kernels::FormatInfo& to = *shape.format;
    const kernels::FormatKernels source_kernels = table_.format(from.index);
    source_kernels.pack(rows.data, rows.stride, count, shape.columns, &from == &to ? panel : spare, rows[count]);
    if (&from == &to) return;
    const int padded_columns = shape.padded_columns();
    if (&from.wide() == &to) return source_kernels.widen(spare, padded_columns, panel, spare);

    constexpr int kPieceColumns = 256;  // As floats, so many columns of a panel stay in L1.
    alignas(64) std::array<float, std::size_t{kPieceColumns} * kPanelRows> values;
    for (int first = 0; first < padded_columns; first += kPieceColumns) {
      const int columns = std::min(kPieceColumns, padded_columns - first);
      source_kernels.expand(spare + from.panel_bytes(first), columns, values.data(), kPanelRows);
      table_.round_weights(values.data(), columns, static_cast<Format>(to.index), panel + to.panel_bytes(first));
    }
  }

  const kernels::KernelTable& table_;
  runtime::WorkerPool& pool_;
  std::span<const topology::Partition> partitions_;
  std::span<const PackingOrder> orders_;
  std::vector<std::vector<LoadBand>> bands_;  // This has one expert's bands for each partition.
  std::size_t strip_bytes_ = 0;
  std::size_t panel_bytes_ = 0;
  topology::Pages scratch_;  // This has a strip and a spare panel for each thread.
  std::span<const int> experts_;
  std::vector<std::array<std::vector<std::byte>, 3>> copies_;  // This has an entry for each thread.
  bool has_begun_ = false;
};

}  // namespace

void pack_experts(StoreHost& host, std::span<const PackingOrder> orders, const Residency& residency,
                  const std::function<void(int done, int total)>& progress) {
  std::size_t expert_bytes = 0;
  for (const PackingOrder& order : orders) expert_bytes += order.source->row_size * order.source->rows;
  if (expert_bytes == 0) return;
  std::vector<int> experts;
  for (int expert = 0; expert < residency.experts(); ++expert) {
    if (residency.holds(expert)) experts.push_back(expert);
  }
  const std::size_t at_a_time = divide_up(kLoadJobBytesPerWorker * host.pool().worker_count(), expert_bytes);

  LoadJob job(host, orders);
  for (std::size_t done = 0; done < experts.size();) {
    const std::size_t count = std::min(at_a_time, experts.size() - done);
    job.run(std::span(experts).subspan(done, count));
    done += count;
    if (progress) progress(static_cast<int>(done), static_cast<int>(experts.size()));
  }
}

}  // namespace hostmoe::moe
