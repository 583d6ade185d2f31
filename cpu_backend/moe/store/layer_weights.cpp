#include "cpu_backend/moe/store/layer_weights.hpp"

#include <algorithm>
#include <cstring>
#include <deque>
#include <numeric>
#include <utility>

#include "base/errors.hpp"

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

// Returns a HeldProjection that has everything but the weights themselves.
HeldProjection describe(const GivenProjection& given, const StoredShape& shape, const sources::Source* source) {
  HeldProjection held{.shape = shape, .source_format = source != nullptr ? &source->format : nullptr};
  if (source != nullptr && source->checkpoint) held.source_layer = source->checkpoint->layer;
  if (const std::span<const float> scales = given.projection.scales; std::ssize(scales) == given.experts) {
    held.expert_scales.assign(scales.begin(), scales.end());
  } else {
    held.row_scales = with_padded_rows(scales, shape);
  }
  held.bias = with_padded_rows(given.projection.bias, shape);
  return held;
}

// Returns null for a projection that comes from packed Matrices.
std::shared_ptr<const sources::Source> source_of(const GivenProjection& given) {
  if (given.projection.source.store) return nullptr;
  return sources::source_of(given.projection, given.experts, given.rows, given.columns);
}

std::vector<kernels::Encoding> encodings_in(const sources::Source& source, const StoredShape& shape) {
  std::vector<kernels::Encoding> encodings;
  if (shape.format != &source.format || !source.view(0).encoding.has_planes()) return encodings;
  for (int expert = 0; expert < source.experts; ++expert) encodings.push_back(source.view(expert).selected_encoding());
  return encodings;
}

// Matrices keep no source, so this makes one over copies of the rows of just these experts.
std::shared_ptr<const sources::Source> source_from(const Store& store, std::span<const int> experts,
                                                   std::deque<std::vector<std::byte>>& copies) {
  const StoredShape& shape = store.shape;
  const kernels::FormatInfo& format = store.narrow_format();
  const kernels::Encoding blocks{{}, {.format = store.nominal_format}, &format};
  std::vector<sources::SourceMatrix> matrices(store.residency.experts(),
                                              {{blocks, {shape.rows}, shape.columns}, {}, 0});
  for (const int expert : experts)
    matrices[expert].view.codes = {copies.emplace_back(store.unpack(expert)), format.row_bytes(shape.columns), 1};
  return std::make_shared<sources::Source>(std::move(matrices), std::nullopt);
}

// Both have as many values for each of the layer's experts. The bits are compared, so that a NaN equals itself.
bool agree_on(std::span<const int> experts, int count, const std::vector<float>& a, const std::vector<float>& b) {
  const std::size_t each = a.size() / count;
  return a.size() == b.size() && std::ranges::all_of(experts, [&](int expert) {
           return each == 0 || std::memcmp(&a[expert * each], &b[expert * each], each * sizeof(float)) == 0;
         });
}

[[noreturn]] void refuse_other_weights() {
  throw invalid_argument(
      "these are not the experts that the layer was loaded from: their sizes, formats, scales or bias differ");
}

void check_same_weights(const HeldProjection& held, const GivenProjection& given, const sources::Source& source,
                        std::span<const int> experts) {
  const HeldProjection other = describe(given, held.shape, &source);
  if (held.source_layer && other.source_layer && other.source_layer != held.source_layer) {
    throw invalid_argument("these are the experts of layer {}, but this one was loaded from layer {}",
                           *other.source_layer, *held.source_layer);
  }
  const auto agree = [&](auto values) { return agree_on(experts, given.experts, held.*values, other.*values); };
  if (other.source_format != held.source_format || !agree(&HeldProjection::expert_scales) ||
      !agree(&HeldProjection::row_scales) || !agree(&HeldProjection::bias))
    refuse_other_weights();
}

}  // namespace

LayerWeights::LayerWeights(StoreHost& host, std::span<const GivenProjection> given, const LayerOptions& options,
                           std::shared_ptr<const void> source_owner)
    : residency_(given.front().experts, options.left_out),
      is_in_place_(options.layout == Layout::in_place),
      source_owner_(is_in_place_ ? std::move(source_owner) : nullptr) {
  std::vector<Store::Room> rooms;
  if (!is_in_place_) rooms = allocate(host, given, options);
  for (const GivenProjection& each : given) {
    const std::shared_ptr<const sources::Source> source = source_of(each);
    const StoredShape shape = stored_shape(each, options, host.partitions());
    HeldProjection& held = projections_.emplace_back(describe(each, shape, source.get()));
    if (!source) {
      held.store = each.projection.source.store;
      shares_stores_ = true;
      if (held.store->backend != host.identity)
        throw invalid_argument("Matrices serve only the backend that packed them");
      continue;
    }
    if (is_in_place_) {
      held.source = source;
      continue;
    }
    held.store = std::make_shared<Store>(Store{shape, shape.format->public_id().value_or(source->nominal_format),
                                               encodings_in(*source, shape), host.identity, residency_, rooms});
    to_pack_.push_back({source, held.store.get()});
    for (int partition = 0; Store::Room & room : rooms) room.first += shape.expert_bytes(partition++);
  }
  resize(residency_.held());
  prepare_paging(host, given);
}

void LayerWeights::prepare_paging(StoreHost& host, std::span<const GivenProjection> given) {
  std::vector<const sources::Source*> kept;
  for (const HeldProjection& held : projections_) {
    if (held.source) kept.push_back(held.source.get());
  }
  files_ = SourceFiles(kept, residency_.experts());
  if (!is_in_place_) return;
  files_.check(residency_.held_experts(), std::identity());
  pager_ = std::make_unique<Pager>(kept);
  if (!host.spans_nodes()) return;
  std::vector<PagePlacer::Rows> rows;
  for (std::size_t i = 0; i < given.size(); ++i)
    rows.push_back({kept[i], projections_[i].shape.split, given[i].row_unit});
  placer_ = std::make_unique<PagePlacer>(std::move(rows), host.partitions(), residency_.held_experts());
}

// The orders are dropped afterwards, so that they keep no source alive.
void LayerWeights::fill(StoreHost& host, const LayerOptions& options) {
  pack_experts(host, std::exchange(to_pack_, {}), residency_.held_experts(), options.progress);
  host.keep_local(memory_);
}

std::vector<Store::Room> LayerWeights::allocate(StoreHost& host, std::span<const GivenProjection> given,
                                                const LayerOptions& options) {
  std::vector<Store::Room> rooms;
  for (int partition = 0; partition < std::ssize(host.partitions()); ++partition) {
    std::size_t& bytes = place_bytes_.emplace_back();
    for (const GivenProjection& each : given) {
      if (!each.projection.source.store)
        bytes += stored_shape(each, options, host.partitions()).expert_bytes(partition);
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
  if (shares_stores_) throw invalid_argument("a layer that shares Matrices cannot drop or load experts");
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
  const std::vector<int> held = residency_.held_experts();  // This allocates, so it must come before the change.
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

void LayerWeights::take(StoreHost& host, std::span<const GivenProjection> given, std::span<const int> experts,
                        const std::function<void(std::size_t bytes)>& before_growing) {
  const std::lock_guard lock(change_mutex_);
  const std::vector<int> taken = those_that_change(experts, true);
  const auto has_same_sizes = [&](const HeldProjection& held, const GivenProjection& each) {
    return each.experts == residency_.experts() && each.rows == held.shape.rows && each.columns == held.shape.columns;
  };
  if (!std::ranges::equal(projections_, given, has_same_sizes)) refuse_other_weights();
  std::vector<PackingOrder> orders;
  std::deque<std::vector<std::byte>> copies;
  for (const GivenProjection& each : given) {
    const HeldProjection& held = projections_[orders.size()];
    const auto& packed = each.projection.source.store;
    orders.push_back({packed ? source_from(*packed, taken, copies) : source_of(each), held.store.get()});
    check_same_weights(held, each, *orders.back().source, taken);
  }
  if (taken.empty()) return;
  if (is_in_place_) return residency_.flip(taken);

  before_growing(taken.size() * std::reduce(place_bytes_.begin(), place_bytes_.end()));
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
