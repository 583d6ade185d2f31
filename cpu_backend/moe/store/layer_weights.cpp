#include "cpu_backend/moe/store/layer_weights.hpp"

#include <algorithm>
#include <utility>

#include "cpu_backend/moe/store/in_place_store.hpp"
#include "cpu_backend/moe/store/packed_store.hpp"
#include "cpu_backend/moe/store/shared_store.hpp"
#include "hostmoe/error.hpp"
#include "kernels/rounding.hpp"

namespace hostmoe::moe {
namespace {

std::vector<float> with_padded_rows(std::span<const float> values, const StoredShape& shape) {
  std::vector<float> padded;
  padded.reserve(values.size() / shape.rows * shape.padded_rows());
  for (std::size_t first = 0; first < values.size(); first += shape.rows) {
    std::ranges::copy(values.subspan(first, shape.rows), std::back_inserter(padded));
    padded.resize(padded.size() + shape.padded_rows() - shape.rows);
  }
  return padded;
}

HeldProjection with_scales_and_bias(std::shared_ptr<const Store> store, const GivenProjection& given) {
  HeldProjection held{std::move(store), {}, {}, {}};
  if (const std::span<const float> scales = given.projection.scales; std::ssize(scales) == given.experts) {
    held.expert_scales.assign(scales.begin(), scales.end());
  } else {
    held.row_scales = with_padded_rows(scales, held.store->shape);
  }
  held.bias = with_padded_rows(given.projection.bias, held.store->shape);
  return held;
}

// What a PackedStore takes of a partition's mapping. The next store starts on a cache line of its own.
std::size_t packed_store_bytes(const StoredShape& shape, int partition, const Residency& residency) {
  return round_up(PackedStore::expert_bytes(shape, partition) * residency.held(), kCacheLineBytes);
}

}  // namespace

LayerWeights::LayerWeights(StoreHost& host, std::span<const GivenProjection> given, const LayerOptions& options,
                           std::shared_ptr<const void> source_owner)
    : residency_(given.front().experts, options.left_out),
      is_in_place_(options.layout == Layout::in_place),
      source_owner_(is_in_place_ ? std::move(source_owner) : nullptr) {
  for (const GivenProjection& each : given) {
    if (const auto shared = shared_store_of(each.projection); shared && shared->backend != host.identity) {
      throw Error(ErrorKind::invalid_argument, "Matrices serve only the backend that packed them");
    }
  }
  std::vector<std::byte*> unused = is_in_place_ ? std::vector<std::byte*>() : allocate(host, given, options);

  std::vector<std::shared_ptr<const sources::RowSource>> in_place;

  // This is the one place that chooses a store.
  const auto make_store = [&](const GivenProjection& each) -> std::shared_ptr<const Store> {
    if (auto shared = shared_store_of(each.projection)) return shared;
    const StoredShape shape = stored_shape(each, options, host.partitions());
    auto source = sources::rows_of(each.projection, each.experts, each.rows, each.columns);
    if (is_in_place_)
      return std::make_shared<InPlaceStore>(shape, in_place.emplace_back(std::move(source)), host.kernels());

    auto packed = std::make_shared<PackedStore>(shape, residency_, unused);
    for (int partition = 0; std::byte * &start : unused) start += packed_store_bytes(shape, partition++, residency_);
    to_pack_.push_back({std::move(source), packed.get()});
    return packed;
  };
  for (const GivenProjection& each : given) projections_.push_back(with_scales_and_bias(make_store(each), each));
  if (!is_in_place_) return;
  pager_ = std::make_unique<Pager>(in_place);
  if (!host.spans_nodes()) return;
  std::vector<PagePlacer::Rows> rows;
  for (std::size_t i = 0; i < given.size(); ++i)
    rows.push_back({in_place[i], projections_[i].store->shape.split, given[i].row_unit});
  placer_ = std::make_unique<PagePlacer>(std::move(rows), host.partitions(), residency_.held_experts());
}

// The orders are dropped afterwards, so that the layer keeps no source alive.
void LayerWeights::fill(StoreHost& host, const LayerOptions& options) {
  pack_experts(host, std::exchange(to_pack_, {}), residency_, options.progress);
}

// Returns where each partition's memory begins.
std::vector<std::byte*> LayerWeights::allocate(StoreHost& host, std::span<const GivenProjection> given,
                                               const LayerOptions& options) {
  std::vector<std::byte*> starts;
  for (int partition = 0; partition < std::ssize(host.partitions()); ++partition) {
    std::size_t bytes = 0;
    for (const GivenProjection& each : given) {
      if (shared_store_of(each.projection)) continue;
      bytes += packed_store_bytes(stored_shape(each, options, host.partitions()), partition, residency_);
    }
    starts.push_back(memory_.emplace_back(host.allocate(partition, bytes)).data());
  }
  return starts;
}

std::size_t LayerWeights::bytes() const {
  std::size_t total = 0;
  for (const topology::Pages& pages : memory_) total += pages.size();
  for (const HeldProjection& held : projections_) {
    total += sizeof(float) * (held.expert_scales.size() + held.row_scales.size() + held.bias.size());
  }
  return total;
}

}  // namespace hostmoe::moe
