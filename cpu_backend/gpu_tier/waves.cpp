#include "cpu_backend/gpu_tier/waves.hpp"

#include <algorithm>
#include <limits>

#include "base/errors.hpp"
#include "cpu_backend/gpu_tier/plan.hpp"
#include "cpu_backend/moe/call/elements.hpp"
#include "cpu_backend/moe/call/forward_job.hpp"

namespace hostmoe::gpu_tier {
namespace {

// For each expert that the layer holds, the slots that name it.
std::vector<std::vector<std::int32_t>> slots_by_expert(const TierLayer& layer, const Batch& batch) {
  const std::int64_t count = batch.tokens * batch.top_k;
  check_range("a prompt's slots", count, 0, std::numeric_limits<std::int32_t>::max());
  std::vector<std::vector<std::int32_t>> slots(layer.loaded->experts());
  const moe::Residency& residency = layer.loaded->weights().residency();
  const int last_id = layer.loaded->experts() - (layer.loaded->computation().router_has_further_ids ? 1 : 0);
  for (std::int32_t slot = 0; slot < count; ++slot) {
    const std::int64_t id = moe::read_integer(batch.expert_ids, slot);
    check_range("an expert's id", id, -1, last_id);
    if (id >= 0 && id < std::ssize(slots) && residency.holds(static_cast<int>(id))) slots[id].push_back(slot);
  }
  return slots;
}

// Gives the kernel the routes of a bank. `experts` has each frame's, or -1.
void compute_bank(int bank, std::span<const int> experts, const std::vector<std::vector<std::int32_t>>& slots_of,
                  const Waves::Compute& compute) {
  std::vector<std::int32_t> slots;
  std::vector<std::int32_t> frames;
  for (int frame = 0; frame < std::ssize(experts); ++frame) {
    if (experts[frame] < 0) continue;
    slots.insert(slots.end(), slots_of[experts[frame]].begin(), slots_of[experts[frame]].end());
    frames.resize(slots.size(), frame);
  }
  if (!slots.empty()) compute({bank, slots, frames});
}

// Those that the layer would most likely stream, if it streams so many.
std::vector<int> likeliest_experts(const TierLayer& layer, const CachePolicy* cached, std::size_t count) {
  std::vector<int> experts = layer.held_experts;
  if (cached != nullptr) std::erase_if(experts, [&](int expert) { return cached->frame_of(expert).has_value(); });
  std::ranges::stable_sort(experts, std::greater(), [&](int expert) { return layer.demand.of(expert); });
  experts.resize(std::min(experts.size(), count));
  return experts;
}

// The CPU's experts, as a background call, so that the writing of waves overtakes it and the link never waits.
class CpuShare {
 public:
  CpuShare(moe::Engine& engine, const TierLayer& layer, const Batch& batch, std::span<const std::uint8_t> skipped)
      : pool_(engine.pool()), job_(engine.workspace(true), layer.loaded->computation(), in_background(batch, skipped)) {
    pool_.submit(job_);
  }
  CpuShare(const CpuShare&) = delete;
  CpuShare& operator=(const CpuShare&) = delete;

  ~CpuShare() {
    if (!job_.done()) pool_.cancel(job_);
    pool_.wait(job_);
  }

  void finish() {
    pool_.wait(job_);
    job_.rethrow();
  }

 private:
  static Batch in_background(Batch batch, std::span<const std::uint8_t> skipped) {
    batch.skipped_experts = skipped.data();
    batch.background = true;
    return batch;
  }

  runtime::WorkerPool& pool_;
  moe::ForwardJob job_;
};

// The seconds that the hidden states take to the CPU, and its output back.
double round_trip(const TierLayer& layer, const Batch& batch) {
  const std::size_t token_bytes = layer.loaded->hidden_size() * (moe::element_bytes(batch.hidden_states.type) +
                                                                 moe::element_bytes(batch.output.type));
  return static_cast<double>(batch.tokens * token_bytes) / static_cast<double>(layer.layout.bytes) *
         layer.rates.value().upload;
}

// Takes up to so many from the front.
std::span<const int> take(std::span<const int>& experts, std::size_t most) {
  const std::span<const int> taken = experts.first(std::min(most, experts.size()));
  experts = experts.subspan(taken.size());
  return taken;
}

}  // namespace

Waves::Waves(const Context& context, Uploader& uploader, std::span<std::byte> memory, cuda::Handle stream)
    : context_(context),
      uploader_(uploader),
      half_bytes_(memory.size() / 2 / kArrayAlignment * kArrayAlignment),
      halves_{Half{memory.data(), context.new_event(), context.new_event()},
              Half{memory.data() + half_bytes_, context.new_event(), context.new_event()}} {
  // An allocator may hand out memory that the stream is still using.
  for (const Half& half : halves_) context.driver().record(half.released.get(), stream);
}

Waves::~Waves() {
  for (const Half& half : halves_) {
    if (half.upload.valid()) half.upload.wait();
  }
}

int Waves::frames(const TierLayer& layer) const {
  return static_cast<int>(std::min(half_bytes_ / layer.layout.bytes, layer.held_experts.size()));
}

void Waves::upload(const TierLayer& layer, std::span<const int> experts, cuda::Handle stream) {
  check_range("the number of experts", std::ssize(experts), 1, frames(layer));
  send(halves_[0], layer, experts, stream);
  receive(halves_[0], stream);
}

// The stream has been given every kernel that reads the half's old contents, so the copies wait for it as it is now.
void Waves::send(Half& half, const TierLayer& layer, std::span<const int> experts, cuda::Handle stream) {
  if (half.upload.valid()) half.upload.wait();
  half.layer = nullptr;
  context_.driver().record(half.released.get(), stream);
  Shipment shipment{&layer, {half.memory, frames(layer)}};
  for (const int expert : experts) shipment.moves.push_back({expert, static_cast<int>(shipment.moves.size())});
  half.experts.assign(experts.begin(), experts.end());
  half.upload = uploader_.send({{std::move(shipment)}, half.released.get(), half.arrived.get()});
  half.layer = &layer;
}

void Waves::receive(Half& half, cuda::Handle stream) {
  half.layer = nullptr;
  if (const std::exception_ptr error = half.upload.get()) std::rethrow_exception(error);
  context_.driver().enqueue_wait(stream, half.arrived.get());
}

// After a failure, the other half's upload may well have failed too.
Waves::Outcome Waves::run(moe::Engine& engine, const Prompt& prompt, cuda::Handle stream, const Compute& compute) {
  try {
    return run_layer(engine, prompt, stream, compute);
  } catch (...) {
    for (Half& half : halves_) half.layer = nullptr;
    throw;
  }
}

Waves::Outcome Waves::run_layer(moe::Engine& engine, const Prompt& prompt, cuda::Handle stream,
                                const Compute& compute) {
  const TierLayer& layer = prompt.layer;
  const std::vector<std::vector<std::int32_t>> slots = slots_by_expert(layer, prompt.batch);
  std::vector<int> routes;
  routes.reserve(slots.size());
  for (const std::vector<std::int32_t>& each : slots) routes.push_back(static_cast<int>(each.size()));

  std::vector<std::uint8_t> is_on_gpu(slots.size());
  const std::span<const int> cached = prompt.cached != nullptr ? prompt.cached->occupants() : std::span<const int>();
  for (const int expert : cached) {
    if (expert >= 0) is_on_gpu[expert] = 1;
  }
  // An expert that was sent ahead may have entered the cache since, and must be computed only once.
  for (Half& half : halves_) {
    if (half.layer != &layer) half.layer = nullptr;
    for (int& expert : half.experts) {
      if (half.layer != nullptr && expert >= 0 && std::exchange(is_on_gpu[expert], 1) != 0) expert = -1;
    }
  }

  const PromptSplit split =
      split_prompt(routes, is_on_gpu, layer.rates.value(), frames(layer), round_trip(layer, prompt.batch));
  for (const int expert : split.streamed) is_on_gpu[expert] = 1;
  std::span<const int> to_send = split.streamed;
  int sent = static_cast<int>(to_send.size());

  // Once this layer's waves are on their way, the link would be idle through the next attention. So a half that falls
  // free gets a wave of the next layer. That will probably stream as many as this one, and half of them are a safe bet.
  std::size_t streamed = to_send.size();
  for (const Half& half : halves_) streamed += half.layer != nullptr ? half.experts.size() : 0;
  std::vector<int> likeliest;
  if (prompt.next_layer != nullptr) likeliest = likeliest_experts(*prompt.next_layer, prompt.next_cached, streamed / 2);
  std::span<const int> to_send_ahead = likeliest;
  const auto refill = [&](Half& half) {
    if (!to_send.empty()) return send(half, layer, take(to_send, frames(layer)), stream);
    const std::span<const int> ahead = take(to_send_ahead, to_send_ahead.empty() ? 0 : frames(*prompt.next_layer));
    if (!ahead.empty()) send(half, *prompt.next_layer, ahead, stream);
    sent += static_cast<int>(ahead.size());
  };

  if (halves_[next_half_].layer == nullptr) next_half_ ^= 1;
  for (const int index : {next_half_, next_half_ ^ 1}) {
    if (halves_[index].layer == nullptr && !to_send.empty()) refill(halves_[index]);
  }
  bool cpu_has_share = false;
  for (std::size_t expert = 0; expert < routes.size(); ++expert)
    cpu_has_share |= routes[expert] > 0 && is_on_gpu[expert] == 0;
  std::optional<CpuShare> share;
  if (cpu_has_share) {
    prompt.fetch_inputs();
    share.emplace(engine, layer, prompt.batch, is_on_gpu);
  } else {  // A call would have counted the demand.
    for (int expert = 0; expert < std::ssize(routes); ++expert)
      layer.loaded->weights().residency().count_hits(expert, routes[expert]);
  }
  compute_bank(Wave::kCache, cached, slots, compute);
  for (; halves_[next_half_].layer == &layer; next_half_ ^= 1) {
    Half& half = halves_[next_half_];
    receive(half, stream);
    compute_bank(next_half_, half.experts, slots, compute);
    refill(half);
  }
  if (share) share->finish();
  return {sent, cpu_has_share};
}

}  // namespace hostmoe::gpu_tier
