#include "cpu_backend/gpu_tier/cache.hpp"

#include <algorithm>
#include <limits>

#include "base/errors.hpp"
#include "base/rounding.hpp"

namespace hostmoe::gpu_tier {
namespace {

// Frames serve nobody while they are being replaced, and a prompt waits for them. So much takes 10 ms at 25 GB/s.
constexpr std::size_t kMostUploadBytes = 256 << 20;

// Each failure empties some frames, so after so many the cache stays as it is.
constexpr int kMostFailures = 3;

CachePlan lay_out(std::span<const TierLayer> layers, const std::vector<bool>& is_cached, double share) {
  CachePlan plan{.places = std::vector<CachePlace>(layers.size())};
  const auto take = [&](std::size_t bytes) {
    return std::exchange(plan.bytes, plan.bytes + round_up(bytes, kArrayAlignment));
  };
  for (std::size_t i = 0; i < layers.size(); ++i) {
    if (!is_cached[i]) continue;
    CachePlace& place = plan.places[i];
    place.frames = static_cast<int>(share * static_cast<double>(layers[i].held_experts.size()));
    if (place.frames == 0) continue;
    place.table = take(sizeof(std::int32_t) * (layers[i].loaded->experts() + 1));
    place.mask = take(layers[i].loaded->experts());
  }
  plan.index_bytes = plan.bytes;
  for (std::size_t i = 0; i < layers.size(); ++i)
    plan.places[i].bank = take(plan.places[i].frames * layers[i].layout.bytes);
  return plan;
}

CachePlan largest_plan(std::span<const TierLayer> layers, const std::vector<bool>& is_cached, std::size_t budget) {
  int experts = 1;
  for (const TierLayer& layer : layers) experts = std::max(experts, layer.loaded->experts());
  // The half keeps the rounding of a share from losing a frame.
  for (int frames = experts;; --frames) {
    CachePlan plan = lay_out(layers, is_cached, frames == 0 ? 0 : std::min((frames + 0.5) / experts, 1.0));
    if (plan.bytes <= budget) return plan;
  }
}

}  // namespace

CachePlan plan_cache(std::span<const TierLayer> layers, std::size_t budget,
                     const std::function<bool(const TierLayer&, int frames)>& pays) {
  std::vector<bool> is_cached;
  for (const TierLayer& layer : layers) is_cached.push_back(pays(layer, static_cast<int>(layer.held_experts.size())));
  const CachePlan trial = largest_plan(layers, is_cached, budget);
  for (std::size_t i = 0; i < layers.size(); ++i) is_cached[i] = pays(layers[i], trial.places[i].frames);
  return largest_plan(layers, is_cached, budget);
}

Cache::Cache(const Context& context, Uploader& uploader, std::span<const TierLayer> layers, CachePlan plan,
             std::byte* memory, cuda::Handle stream, Count count)
    : context_(context),
      uploader_(uploader),
      layers_(layers),
      plan_(std::move(plan)),
      memory_(memory),
      count_(std::move(count)),
      index_(context.new_pinned(plan_.index_bytes)),
      switched_(context.new_event()),
      arrived_(context.new_event()) {
  for (std::size_t i = 0; i < layers.size(); ++i)
    policies_.emplace_back(layers[i].held_experts, layers[i].loaded->experts(), plan_.places[i].frames);
  switch_and_upload(stream, std::numeric_limits<std::size_t>::max(), false);
  finish_uploads(stream);
}

Cache::~Cache() {
  if (upload_.valid()) upload_.wait();
}

void Cache::step(cuda::Handle stream) {
  cuda::Driver& driver = context_.driver();
  if (!driver.has_passed(switched_.get())) return;
  if (upload_.valid()) {
    if (upload_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return;
    if (!driver.has_passed(arrived_.get())) return;
    settle();
  }
  switch_and_upload(stream, failures_in_a_row_ < kMostFailures ? kMostUploadBytes : 0, true);
}

void Cache::finish_uploads(cuda::Handle stream) {
  if (!upload_.valid()) return;
  upload_.wait();
  context_.driver().wait(arrived_.get());
  settle();
  context_.driver().wait(switched_.get());
  switch_index(stream);
}

void Cache::settle() {
  const bool have_arrived = upload_.get() == nullptr;
  for (CachePolicy& policy : policies_) policy.settle(have_arrived);
  GpuTierCounters uploads;
  (have_arrived ? uploads.cache_uploads : uploads.failed_uploads) = uploading_experts_;
  count_(uploads);
  failures_in_a_row_ = have_arrived ? 0 : failures_in_a_row_ + 1;
  is_index_stale_ = true;
}

// The layers take turns, so that each gets its best uploads before any gets a lesser one.
std::vector<Shipment> Cache::reserve_frames(std::size_t most_bytes) {
  std::vector<Shipment> shipments(layers_.size());
  std::size_t bytes = 0;
  for (std::size_t content_layers = 0; content_layers < layers_.size() && bytes < most_bytes;) {
    const std::size_t i = std::exchange(first_layer_, (first_layer_ + 1) % layers_.size());
    const std::optional<Move> move = policies_[i].reserve(layers_[i].demand);
    content_layers = move ? 0 : content_layers + 1;
    if (!move) continue;
    shipments[i].layer = &layers_[i];
    shipments[i].bank = {memory_ + plan_.places[i].bank, plan_.places[i].frames};
    shipments[i].moves.push_back(*move);
    bytes += layers_[i].layout.bytes;
  }
  std::erase_if(shipments, [](const Shipment& shipment) { return shipment.moves.empty(); });
  return shipments;
}

void Cache::switch_and_upload(cuda::Handle stream, std::size_t most_bytes, bool background) {
  try {
    std::vector<Shipment> shipments = reserve_frames(most_bytes);
    if (is_index_stale_ || !shipments.empty()) switch_index(stream);
    if (shipments.empty()) return;
    uploading_experts_ = 0;
    for (const Shipment& shipment : shipments) uploading_experts_ += shipment.moves.size();
    upload_ = uploader_.send({std::move(shipments), switched_.get(), arrived_.get(), background});
  } catch (...) {
    // The GPU may keep its old table. That is still right, since no frame has been touched.
    for (CachePolicy& policy : policies_) policy.settle(false);
    throw;
  }
}

void Cache::switch_index(cuda::Handle stream) {
  is_index_stale_ = true;
  for (std::size_t i = 0; i < layers_.size(); ++i) {
    const CachePlace& place = plan_.places[i];
    if (place.frames == 0) continue;
    const int experts = layers_[i].loaded->experts();
    auto* table = reinterpret_cast<std::int32_t*>(index_.get() + place.table);
    for (int expert = 0; expert < experts; ++expert) {
      table[expert] = policies_[i].frame_of(expert).value_or(place.frames);
      index_.get()[place.mask + expert] = static_cast<std::byte>(table[expert] != place.frames);
    }
    table[experts] = place.frames;
  }
  context_.driver().enqueue_transfer(stream, memory_, index_.get(), plan_.index_bytes);
  context_.driver().record(switched_.get(), stream);
  is_index_stale_ = false;
}

}  // namespace hostmoe::gpu_tier
