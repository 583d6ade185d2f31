// All of a layer's weights: its projections, the memory of their stores, and which experts are present.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "cpu_backend/moe/paging/page_placer.hpp"
#include "cpu_backend/moe/paging/pager.hpp"
#include "cpu_backend/moe/paging/source_files.hpp"
#include "cpu_backend/moe/store/held_projection.hpp"
#include "cpu_backend/moe/store/holding.hpp"
#include "cpu_backend/moe/store/host.hpp"
#include "cpu_backend/moe/store/load_job.hpp"
#include "cpu_backend/moe/store/residency.hpp"

namespace hostmoe::moe {

class LayerWeights {
 public:
  // Decides how to hold each projection and allocates its memory, but reads no weights. The descriptions must have been
  // validated. `source_owner` is kept if the weights stay in place.
  LayerWeights(StoreHost& host, std::span<const GivenProjection> given, const LayerOptions& options,
               std::shared_ptr<const void> source_owner);
  LayerWeights(const LayerWeights&) = delete;
  LayerWeights& operator=(const LayerWeights&) = delete;

  // Packs, on the host's workers, the stores that need it. Call it once, before any store is read.
  void fill(StoreHost& host, const LayerOptions& options);

  // See Layer::drop_experts and Layer::load_experts. Any thread but a worker may call these. `before_growing` is told
  // how much more memory the layer is about to take, and may throw.
  void drop(std::span<const int> experts);
  void take(StoreHost& host, std::span<const GivenProjection> given, std::span<const int> experts,
            const std::function<void(std::size_t bytes)>& before_growing);

  [[nodiscard]] const Residency& residency() const { return residency_; }

  // They are in the order in which they were given.
  [[nodiscard]] std::span<const HeldProjection> projections() const { return projections_; }

  // One mapping for each partition holds all the packed stores, so that little is lost to partly used huge pages.
  // Each expert's matrices lie together, and the experts that are held fill the mapping from its start.
  [[nodiscard]] std::span<const topology::Pages> memory() const { return memory_; }

  // These are the files of the kept sources. Whoever has read one of those must check them afterwards.
  [[nodiscard]] const SourceFiles& files() const { return files_; }

  // This is null unless the weights stay in place.
  [[nodiscard]] Pager* pager() const { return pager_.get(); }

  // This is null unless they also have several nodes to be on.
  [[nodiscard]] PagePlacer* placer() const { return placer_.get(); }

  [[nodiscard]] bool is_in_place() const { return is_in_place_; }
  [[nodiscard]] const std::shared_ptr<const void>& source_owner() const { return source_owner_; }

  // The memory that the layer owns, which leaves out shared weights and those in place.
  [[nodiscard]] std::size_t bytes() const { return bytes_.load(); }

 private:
  std::vector<Store::Room> allocate(StoreHost& host, std::span<const GivenProjection> given,
                                    const LayerOptions& options);
  void prepare_paging(StoreHost& host, std::span<const GivenProjection> given);
  void resize(int places);
  void close_gaps(std::span<const int> dropped, std::span<const int> held);
  [[nodiscard]] std::vector<int> those_that_change(std::span<const int> experts, bool to_held) const;

  Residency residency_;
  bool is_in_place_;
  bool shares_stores_ = false;
  std::shared_ptr<const void> source_owner_;
  std::vector<topology::Pages> memory_;
  std::vector<std::size_t> place_bytes_;  // One expert takes so many in each partition.
  std::atomic<std::size_t> bytes_{0};
  std::mutex change_mutex_;
  std::vector<HeldProjection> projections_;
  std::vector<PackingOrder> to_pack_;
  SourceFiles files_;
  std::unique_ptr<Pager> pager_;
  std::unique_ptr<PagePlacer> placer_;
};

}  // namespace hostmoe::moe
