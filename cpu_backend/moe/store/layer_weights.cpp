#include "cpu_backend/moe/store/layer_weights.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

#include "cpu_backend/moe/store/in_place_store.hpp"
#include "cpu_backend/moe/store/shared_store.hpp"
#include "hostmoe/error.hpp"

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

HeldProjection hold(std::shared_ptr<const Store> store, const GivenProjection& given, bool is_in_place) {
  const auto source = sources::rows_of(given.projection, given.experts, given.rows, given.columns);
  HeldProjection held{.store = std::move(store), .source_format = &source->format, .source_layer = source->layer()};
  const kernels::FormatInfo* format = held.store->shape.format;
  if (format == &source->format) held.planes = source->planes();
  const bool is_widened = format != &source->format && format == &source->format.wide();
  if (is_in_place || (is_widened && source->owns_bytes())) held.kept_source = source;

  if (const std::span<const float> scales = given.projection.scales; std::ssize(scales) == given.experts) {
    held.expert_scales.assign(scales.begin(), scales.end());
  } else {
    held.row_scales = with_padded_rows(scales, held.store->shape);
  }
  held.bias = with_padded_rows(given.projection.bias, held.store->shape);
  return held;
}

// Both have as many values for each of the layer's experts. The bits are compared, so that a NaN equals itself.
bool agree_on(std::span<const int> experts, int count, const std::vector<float>& a, const std::vector<float>& b) {
  const std::size_t each = a.size() / count;
  return a.size() == b.size() && std::ranges::all_of(experts, [&](int expert) {
           return each == 0 || std::memcmp(&a[expert * each], &b[expert * each], each * sizeof(float)) == 0;
         });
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
  std::vector<PackedStore::Room> unused;
  if (!is_in_place_) unused = allocate(host, given, options);

  std::vector<std::shared_ptr<const sources::RowSource>> in_place;

  // This is the one place that chooses a store.
  const auto make_store = [&](const GivenProjection& each) -> std::shared_ptr<const Store> {
    if (auto shared = shared_store_of(each.projection)) return shared;
    const StoredShape shape = stored_shape(each, options, host.partitions());
    auto source = sources::rows_of(each.projection, each.experts, each.rows, each.columns);
    if (is_in_place_)
      return std::make_shared<InPlaceStore>(shape, in_place.emplace_back(std::move(source)), host.kernels());

    auto packed = std::make_shared<PackedStore>(shape, residency_, unused);
    for (int partition = 0; PackedStore::Room & room : unused)
      room.first += PackedStore::expert_bytes(shape, partition++);
    to_pack_.push_back({std::move(source), packed.get()});
    return packed;
  };
  for (const GivenProjection& each : given) projections_.push_back(hold(make_store(each), each, is_in_place_));
  resize(residency_.held());
  std::vector<const sources::RowSource*> kept;
  for (const HeldProjection& held : projections_) {
    if (held.kept_source) kept.push_back(held.kept_source.get());
  }
  files_ = SourceFiles(kept, residency_.experts());
  if (!is_in_place_) return;
  for (const sources::RowSource* source : kept) source->check_unchanged();
  pager_ = std::make_unique<Pager>(in_place);
  if (!host.spans_nodes()) return;
  std::vector<PagePlacer::Rows> rows;
  for (std::size_t i = 0; i < given.size(); ++i)
    rows.push_back({in_place[i], projections_[i].store->shape.split, given[i].row_unit});
  placer_ = std::make_unique<PagePlacer>(std::move(rows), host.partitions(), residency_.held_experts());
}

// The orders are dropped afterwards, so that the layer keeps no source alive.
void LayerWeights::fill(StoreHost& host, const LayerOptions& options) {
  pack_experts(host, std::exchange(to_pack_, {}), residency_.held_experts(), options.progress);
  host.keep_local(memory_);
}

std::vector<PackedStore::Room> LayerWeights::allocate(StoreHost& host, std::span<const GivenProjection> given,
                                                      const LayerOptions& options) {
  std::vector<PackedStore::Room> rooms;
  for (int partition = 0; partition < std::ssize(host.partitions()); ++partition) {
    std::size_t& bytes = place_bytes_.emplace_back();
    for (const GivenProjection& each : given) {
      if (shared_store_of(each.projection)) continue;
      bytes += PackedStore::expert_bytes(stored_shape(each, options, host.partitions()), partition);
    }
    rooms.push_back({memory_.emplace_back(host.allocate(partition, 0, bytes * residency_.experts())).data(), bytes});
  }
  return rooms;
}

void LayerWeights::resize(int places) {
  std::size_t total = 0;
  for (std::size_t partition = 0; partition < memory_.size(); ++partition) {
    memory_[partition].resize(places * place_bytes_[partition]);
    total += memory_[partition].size();
  }
  for (const HeldProjection& held : projections_) {
    total += sizeof(float) * (held.expert_scales.size() + held.row_scales.size() + held.bias.size());
  }
  bytes_.store(total);
}

std::vector<int> LayerWeights::those_that_change(std::span<const int> experts, bool to_held) const {
  if (std::ranges::any_of(projections_, [](const HeldProjection& held) {
        return dynamic_cast<const SharedStore*>(held.store.get()) != nullptr;
      })) {
    throw Error(ErrorKind::invalid_argument, "a layer that shares Matrices cannot drop or load experts");
  }
  std::vector<int> changing;
  for (const int expert : experts) {
    residency_.check_id(expert);
    if (residency_.holds(expert) != to_held) changing.push_back(expert);
  }
  std::ranges::sort(changing);
  changing.erase(std::unique(changing.begin(), changing.end()), changing.end());
  return changing;
}

void LayerWeights::drop(std::span<const int> experts) {
  const std::lock_guard lock(change_mutex_);
  const std::vector<int> dropped = those_that_change(experts, false);
  if (dropped.empty()) return;
  const std::vector<int> held = residency_.held_experts();  // Nothing may fail once they are gone.
  residency_.flip(dropped);
  if (!is_in_place_) return close_gaps(dropped, held);
  for (const int expert : dropped) pager_->release(expert);
}

// Giving back the gaps themselves would break up huge pages all over the layer. So the last experts move into them.
void LayerWeights::close_gaps(std::span<const int> dropped, std::span<const int> held) {
  const auto is_beyond = [&](int expert) { return residency_.place(expert) >= residency_.held(); };
  auto gap = dropped.begin();
  for (const int expert : held) {
    if (!residency_.holds(expert) || !is_beyond(expert)) continue;
    gap = std::find_if_not(gap, dropped.end(), is_beyond);
    const int place = residency_.place(*gap++);
    for (std::size_t partition = 0; partition < memory_.size(); ++partition) {
      const std::size_t bytes = place_bytes_[partition];
      std::byte* first = memory_[partition].data();
      std::copy_n(first + residency_.place(expert) * bytes, bytes, first + place * bytes);
    }
    residency_.set_place(expert, place);
  }
  if (gap != dropped.begin()) residency_.flip({});  // A call may still be reading an old place.
  resize(residency_.held());
}

void LayerWeights::check_same_weights(std::span<const GivenProjection> given, std::span<const int> experts) const {
  const auto agrees = [&](const HeldProjection& held, const GivenProjection& each) {
    const StoredShape& shape = held.store->shape;
    if (each.experts != residency_.experts() || each.rows != shape.rows || each.columns != shape.columns) return false;
    const HeldProjection other = hold(held.store, each, false);
    if (held.source_layer && other.source_layer && other.source_layer != held.source_layer) {
      throw Error(ErrorKind::invalid_argument,
                  fmt::format("these are the experts of layer {}, but this one was loaded from layer {}",
                              *other.source_layer, *held.source_layer));
    }
    return other.source_format == held.source_format &&
           agree_on(experts, each.experts, held.expert_scales, other.expert_scales) &&
           agree_on(experts, each.experts, held.row_scales, other.row_scales) &&
           agree_on(experts, each.experts, held.bias, other.bias);
  };
  if (!std::ranges::equal(projections_, given, agrees)) {
    throw Error(
        ErrorKind::invalid_argument,
        "these are not the experts that the layer was loaded from: their sizes, formats, scales or bias differ");
  }
}

void LayerWeights::take(StoreHost& host, std::span<const GivenProjection> given, std::span<const int> experts,
                        const std::function<void(std::size_t bytes)>& before_growing) {
  const std::lock_guard lock(change_mutex_);
  const std::vector<int> taken = those_that_change(experts, true);
  check_same_weights(given, taken);
  if (taken.empty()) return;
  if (is_in_place_) return residency_.flip(taken);

  before_growing(taken.size() * std::reduce(place_bytes_.begin(), place_bytes_.end()));
  std::vector<PackingOrder> orders;
  for (const GivenProjection& each : given) {
    orders.push_back({sources::rows_of(each.projection, each.experts, each.rows, each.columns),
                      &dynamic_cast<const PackedStore&>(*projections_[orders.size()].store)});
  }
  int places = residency_.held();
  for (const int expert : taken) residency_.set_place(expert, places++);
  try {
    resize(places);
    pack_experts(host, orders, taken, {});
    host.keep_local(memory_);
  } catch (...) {
    resize(residency_.held());
    throw;
  }
  residency_.flip(taken);
}

}  // namespace hostmoe::moe
