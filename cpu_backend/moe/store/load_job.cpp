#include "cpu_backend/moe/store/load_job.hpp"

#include <algorithm>
#include <array>
#include <future>
#include <utility>
#include <vector>

#include "base/rounding.hpp"
#include "cpu_backend/moe/store/partition_tile.hpp"
#include "cpu_backend/runtime/job.hpp"
#include "topology/paging.hpp"

namespace hostmoe::moe {
namespace {

using kernels::kPanelRows;
using sources::kLoadRows;

// A band of rows fills about one huge page, so that few threads fault on the same one.
constexpr std::size_t kLoadBandBytes = std::size_t{2} << 20;

// At the end of a job, workers are idle for half a band on average. That is 3% of a job of this size.
constexpr std::size_t kLoadJobBytesPerWorker = 16 * kLoadBandBytes;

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
        round_up(static_cast<int>(divide_up(kLoadBandBytes, shape.panel_bytes())) * kPanelRows, kLoadRows);
    for (int row = shape.split[partition].first; row < end; row += height) {
      bands.push_back({&order, {row, std::min(height, end - row)}});
    }
  }
  return bands;
}

// Packs a few experts in one phase. The same job then runs again for the next few.
class LoadJob final : public runtime::Job {
 public:
  LoadJob(StoreHost& host, std::span<const PackingOrder> orders)
      : Job(true),
        table_(host.kernels()),
        pool_(host.pool()),
        partitions_(host.partitions()),
        orders_(orders),
        copies_(pool_.max_threads()) {
    for (int partition = 0; partition < std::ssize(partitions_); ++partition) {
      bands_.push_back(bands_of_an_expert(orders, partition));
    }
    for (const PackingOrder& order : orders) {
      if (&order.source->format == order.store->shape.format) continue;
      spare_bytes_ = std::max(spare_bytes_, kLoadRows / kPanelRows * order.source->panel_bytes);
    }
    spare_ = topology::Pages(pool_.max_threads() * spare_bytes_, host.page_size());
  }

  void run(std::span<const int> experts) {
    experts_ = experts;
    has_begun_ = false;
    pool_.run(*this);
    rethrow();
    for (const PackingOrder& order : orders_) {
      for (const int expert : experts) {
        for (const sources::Extent& extent : order.source->extents(expert)) {
          if (extent.file() != nullptr) extent.file()->check_unchanged();
        }
        pool_.step_aside();
        order.source->release(expert);
      }
    }
  }

 private:
  [[nodiscard]] const char* name() const override { return "load"; }

  bool next_phase(runtime::Phase& phase) override {
    // Where the system refuses to bind memory, a page goes to the node of the thread that first writes it.
    phase = {.runs = pool_.worker_count(), .run_length = PartitionTile::kRunLength, .local_only = true, .name = "pack"};
    return !std::exchange(has_begun_, true);
  }

  void run_tile(runtime::TileId id) override {
    const PartitionTile tile(partitions_, id.index);
    const std::vector<LoadBand>& bands = bands_[tile.partition()];
    const int each = static_cast<int>(bands.size());
    tile.for_each_band(each * static_cast<int>(experts_.size()), [&](int index) {
      pack_band(bands[index % each], tile.partition(), experts_[index / each], id.thread);
    });
  }

  // Rows that change their format are first packed into spare panels, since the conversions work on those.
  void pack_band(const LoadBand& band, int partition, int expert, int thread) {
    const PackingOrder& order = *band.order;
    const bool is_converted = &order.source->format != order.store->shape.format;
    std::byte* spare = spare_.data() + thread * spare_bytes_;
    for (int first = band.rows.first; first < band.rows.end(); first += kLoadRows) {
      between_steps(thread);
      const int count = std::min(kLoadRows, band.rows.end() - first);
      const auto place = [&](int row) { return order.store->locate({partition, expert, first + row}); };
      order.source->load(table_, {expert, first, count}, is_converted ? spare : place(0), copies_[thread]);
      for (int row = 0; is_converted && row < count; row += kPanelRows) {
        convert_panel(order, spare + row / kPanelRows * order.source->panel_bytes, place(row));
      }
    }
  }

  void convert_panel(const PackingOrder& order, const std::byte* spare, std::byte* panel) const {
    const StoredShape& shape = order.store->shape;
    const kernels::FormatInfo& from = order.source->format;
    const kernels::FormatInfo& to = *shape.format;
    const kernels::FormatKernels source_kernels = table_.format(from.index);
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
  std::size_t spare_bytes_ = 0;
  topology::Pages spare_;  // This has some panels for each thread.
  std::span<const int> experts_;
  std::vector<sources::LoadBuffers> copies_;  // This has an entry for each thread.
  bool has_begun_ = false;
};

// Brings some experts in from the disk, on threads of its own, so that no worker waits for it.
class ReadAhead {
 public:
  ReadAhead(runtime::WorkerPool& pool, std::span<const PackingOrder> orders, std::size_t expert_bytes)
      : pool_(pool), orders_(orders), expert_bytes_(expert_bytes) {}

  void start(std::span<const int> experts) {
    constexpr std::size_t kMostReaders = 4;  // One thread cannot fill the page cache as fast as an SSD reads.
    constexpr std::size_t kBytesWorthThreads = 8 << 20;  // For less, the loading thread reads when it waits.
    const std::size_t readers = std::min(kMostReaders, experts.size());
    const bool has_threads = experts.size() * expert_bytes_ >= kBytesWorthThreads;
    const runtime::SignalsBlocked blocked;
    for (std::size_t first = 0; first < readers; ++first) {
      readers_.push_back(std::async(has_threads ? std::launch::async | std::launch::deferred : std::launch::deferred,
                                    [this, experts, first, readers, loader = std::this_thread::get_id()] {
                                      if (std::this_thread::get_id() != loader) runtime::never_preempt_on_waking();
                                      for (std::size_t i = first; i < experts.size(); i += readers) read(experts[i]);
                                    }));
    }
  }

  void wait() {
    for (std::future<void>& reader : std::exchange(readers_, {})) reader.get();
  }

 private:
  void read(int expert) const {
    bool was_missing = false;
    for_each_step(expert, [&](std::span<const std::byte> bytes) { was_missing |= topology::request_pages(bytes); });
    if (!was_missing) return;
    for_each_step(expert, topology::await_pages);
    for (const PackingOrder& order : orders_) order.source->release(expert);  // They stay in the page cache.
  }

  // A reader may have taken a worker's core, and the system would let it stay for milliseconds. So it works in short
  // steps, and stands aside between them if there is a call.
  void for_each_step(int expert, auto step) const {
    constexpr std::size_t kStepBytes = std::size_t{256} << 10;  // They take a tenth of a millisecond or so.
    for (const PackingOrder& order : orders_) {
      for (const auto& [extent, mapping] : order.source->extents(expert)) {
        for (std::size_t at = 0; at < extent.size(); at += kStepBytes) {
          pool_.step_aside();
          step(extent.subspan(at, std::min(kStepBytes, extent.size() - at)));
        }
      }
    }
  }

  runtime::WorkerPool& pool_;
  std::span<const PackingOrder> orders_;
  std::size_t expert_bytes_;
  std::vector<std::future<void>> readers_;  // Destroying these waits for their threads.
};

}  // namespace

void pack_experts(StoreHost& host, std::span<const PackingOrder> orders, std::span<const int> experts,
                  const std::function<void(int done, int total)>& progress) {
  std::size_t expert_bytes = 0;
  for (const PackingOrder& order : orders) expert_bytes += order.source->row_size * order.source->rows;
  if (expert_bytes == 0) return;
  const std::size_t at_a_time = divide_up(kLoadJobBytesPerWorker * host.pool().worker_count(), expert_bytes);

  const auto few_from = [&](std::size_t first) {
    return experts.subspan(first, std::min(at_a_time, experts.size() - first));
  };

  const runtime::NoThreadCancel no_cancel;
  LoadJob job(host, orders);
  ReadAhead read_ahead(host.pool(), orders, expert_bytes);
  read_ahead.start(few_from(0));
  for (std::size_t done = 0; done < experts.size();) {
    const std::span<const int> few = few_from(done);
    done += few.size();
    read_ahead.wait();
    read_ahead.start(few_from(done));
    job.run(few);
    if (progress) progress(static_cast<int>(done), static_cast<int>(experts.size()));
  }
}

}  // namespace hostmoe::moe
