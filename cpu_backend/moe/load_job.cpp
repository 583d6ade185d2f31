#include "cpu_backend/moe/load_job.hpp"

#include <algorithm>
#include <array>
#include <span>
#include <vector>

#include "cpu_backend/moe/arithmetic.hpp"
#include "cpu_backend/runtime/job.hpp"

namespace hostmoe::moe {
namespace {

using kernels::kPanelRows;

// A transposed source gives whole cache lines from this many rows on, and a strip of them still fits L2.
constexpr int kStripRows = 64;

// A tile writes about a huge page, so that few threads fault on the same one.
constexpr std::size_t kTileBytes = std::size_t{2} << 20;

// A batch ends with workers idle for half a tile: 3% at this size.
constexpr std::size_t kBatchBytesPerWorker = 16 * kTileBytes;

// Some rows of one expert.
struct Share {
  const PackedProjection* projection;
  RowRange rows;
};

std::vector<const PackedProjection*> unpacked(const PackedLayer& layer) {
  std::vector<const PackedProjection*> projections = layer.projections();
  std::erase_if(projections, [](const PackedProjection* projection) { return !projection->source; });
  return projections;
}

std::vector<Share> shares_of(const PackedLayer& layer, int partition) {
  std::vector<Share> shares;
  for (const PackedProjection* projection : unpacked(layer)) {
    const RowRange range = projection->rows[partition];
    const int end = std::min(range.first + range.count, projection->source_rows);
    const int height =
        round_up(static_cast<int>(divide_up(kTileBytes, projection->panel_bytes)) * kPanelRows, kStripRows);
    for (int row = range.first; row < end; row += height)
      shares.push_back({projection, {row, std::min(height, end - row)}});
  }
  return shares;
}

class LoadJob final : public runtime::Job {
 public:
  LoadJob(Engine& engine, const PackedLayer& layer) : engine_(engine), layer_(layer) {
    for (std::size_t partition = 0; partition < engine.partitions().size(); ++partition) {
      shares_.push_back(shares_of(layer, static_cast<int>(partition)));
    }
    for (const PackedProjection* projection : unpacked(layer)) {
      strip_bytes_ = std::max(strip_bytes_, kStripRows * projection->source->row_size);
      panel_bytes_ = std::max(panel_bytes_, projection->source->format.panel_bytes(projection->columns));
    }
    scratch_ = topology::Pages(engine.pool().thread_slots() * (strip_bytes_ + panel_bytes_));
  }

  void run(std::span<const int> experts) {
    experts_ = experts;
    step_ = Step::start;
    engine_.pool().run(*this);
    rethrow();
  }

 private:
  enum class Step { start, pack, release };

  bool next_phase(runtime::Phase& phase) override {
    if (step_ == Step::release) return false;
    step_ = step_ == Step::start ? Step::pack : Step::release;
    // Here, and not before submission, because an earlier job may be using the workspace until now.
    if (step_ == Step::pack) engine_.workspace().reserve_for(layer_, engine_.kernels(), engine_.pool().thread_slots());
    for (std::size_t partition = 0; partition < shares_.size(); ++partition) {
      const std::size_t each = step_ == Step::pack ? shares_[partition].size() : partition == 0;
      phase.tiles[partition] = static_cast<int>(each * experts_.size());
    }
    phase.local_only = step_ == Step::pack;  // where binding is refused, the first touch decides the node
    return true;
  }

  void run_tile(runtime::TileId tile) override {
    if (step_ == Step::release) {
      for (const PackedProjection* projection : unpacked(layer_)) projection->source->release(experts_[tile.index]);
      return;
    }
    const std::vector<Share>& shares = shares_[tile.partition];
    const int expert = experts_[tile.index / shares.size()];
    const auto [projection, range] = shares[tile.index % shares.size()];
    std::byte* buffer = scratch_.data() + tile.thread * (strip_bytes_ + panel_bytes_);
    for (int first = range.first; first < range.first + range.count; first += kStripRows) {
      const int count = std::min(kStripRows, range.first + range.count - first);
      const kernels::Rows strip = projection->source->read(expert, first, count, buffer);
      for (int row = 0; row < count; row += kPanelRows) {
        pack(*projection, {strip[row], strip.stride}, std::min(kPanelRows, count - row), buffer + strip_bytes_,
             projection->panel(tile.partition, expert, first + row));
      }
    }
  }

  void pack(const PackedProjection& projection, kernels::Rows rows, int count, std::byte* spare,
            std::byte* panel) const {
    const kernels::FormatInfo& from = projection.source->format;
    const kernels::FormatInfo& to = *projection.format;
    const kernels::FormatKernels source_kernels = engine_.kernels().format(from.index);
    source_kernels.pack(rows.data, rows.stride, count, projection.source_columns, &from == &to ? panel : spare,
                        rows[count]);
    if (&from == &to) return;
    if (&from.wide() == &to) return source_kernels.widen(spare, projection.columns, panel, spare);

    constexpr int kPieceColumns = 256;  // as floats, they stay in L1
    alignas(64) std::array<float, std::size_t{kPieceColumns} * kPanelRows> values;
    for (int first = 0; first < projection.columns; first += kPieceColumns) {
      const int columns = std::min(kPieceColumns, projection.columns - first);
      source_kernels.expand(spare + from.panel_bytes(first), columns, values.data(), kPanelRows);
      engine_.kernels().round_weights(values.data(), columns, static_cast<Format>(to.index),
                                      panel + to.panel_bytes(first));
    }
  }

  Engine& engine_;
  const PackedLayer& layer_;
  std::vector<std::vector<Share>> shares_;  // for each partition
  std::size_t strip_bytes_ = 0;
  std::size_t panel_bytes_ = 0;
  topology::Pages scratch_;  // a strip and a panel for each thread
  std::span<const int> experts_;
  Step step_ = Step::start;
};

}  // namespace

void load_weights(Engine& engine, const PackedLayer& layer, const LayerOptions& options) {
  std::vector<int> experts;
  const bool packs = options.layout != Layout::in_place && !unpacked(layer).empty();
  for (int expert = 0; packs && expert < layer.experts; ++expert) {
    if (layer.residency.holds(expert)) experts.push_back(expert);
  }
  std::size_t expert_bytes = 1;
  for (const PackedProjection* projection : unpacked(layer)) {
    expert_bytes += projection->source->row_size * projection->source_rows;
  }
  const std::size_t batch = divide_up(kBatchBytesPerWorker * engine.placement().seats.size(), expert_bytes);

  LoadJob job(engine, layer);
  std::size_t done = 0;
  do {
    const std::size_t count = std::min(batch, experts.size() - done);
    job.run(std::span(experts).subspan(done, count));
    done += count;
    if (options.progress && done > 0) options.progress(static_cast<int>(done), static_cast<int>(experts.size()));
  } while (done < experts.size());
}

}  // namespace hostmoe::moe
