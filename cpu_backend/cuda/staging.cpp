#include "cpu_backend/cuda/staging.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <new>
#include <tuple>

#include "base/errors.hpp"
#include "base/rounding.hpp"
#include "cpu_backend/moe/call/elements.hpp"

namespace hostmoe::cuda {
namespace {

std::size_t array_bytes(int rows, int columns, std::size_t element) {
  return round_up(element * rows * columns, kCacheLineBytes);
}

}  // namespace

bool Request::operator<(const Request& other) const {
  if (layer.owner_before(other.layer)) return true;
  if (other.layer.owner_before(layer)) return false;
  const auto rest = [](const Request& of) {
    return std::tie(of.tokens, of.top_k, of.has_mask, of.hidden_type, of.id_type, of.weight_type, of.output_type,
                    of.deferred_experts, of.adds_deferred);
  };
  return rest(*this) < rest(other);
}

std::size_t StagingLayout::half_bytes(const Request& request) {
  const std::size_t element = request.deferred_experts > 0 ? sizeof(float)
                                                           : std::max(moe::element_bytes(request.hidden_type),
                                                                      moe::element_bytes(request.output_type));
  return array_bytes(request.tokens, request.hidden_size, element) +
         array_bytes(request.tokens, request.top_k, sizeof(std::int64_t)) +
         array_bytes(request.tokens, request.top_k, sizeof(float)) + array_bytes(1, request.experts, 1);
}

StagingLayout::StagingLayout(const Request& request, std::size_t half)
    : output(sizeof(Flags)),
      hidden_states(output + half),
      expert_ids(hidden_states +
                 array_bytes(request.tokens, request.hidden_size, moe::element_bytes(request.hidden_type))),
      router_weights(expert_ids + array_bytes(request.tokens, request.top_k, moe::element_bytes(request.id_type))),
      skipped_experts(router_weights +
                      array_bytes(request.tokens, request.top_k, moe::element_bytes(request.weight_type))) {}

StagingArea::StagingArea(Link& link, std::byte* memory, DeviceAddress address, std::size_t half)
    : link_(link), memory_(memory), address_(address), half_(half) {
  new (memory) Flags;
}

void StagingArea::prepare_for(const Request& request) {
  if (request.deferred_experts > 0 && deferred_copy_.empty()) deferred_copy_.resize(sizeof(Flags) + 2 * half_);
}

Batch StagingArea::batch_in(std::byte* base, const Request& request) const {
  const StagingLayout layout(request, half_);
  return {.tokens = request.tokens,
          .top_k = request.top_k,
          .hidden_states = {base + layout.hidden_states, request.hidden_type},
          .expert_ids = {base + layout.expert_ids, request.id_type},
          .router_weights = {base + layout.router_weights, request.weight_type},
          .output = {base + layout.output, request.output_type},
          .skipped_experts =
              request.has_mask ? reinterpret_cast<const std::uint8_t*>(base + layout.skipped_experts) : nullptr};
}

// The stream is released a moment before the round's job counts as done, and may be back by then.
bool StagingArea::answer(moe::Engine& engine) noexcept {
  if (is_abandoned()) return true;
  const std::uint64_t ready = flags().ready.load();
  if (ready == 0 || !round_.done()) return false;
  flags().ready.store(0);
  start(&engine, *std::bit_cast<const Request*>(ready));
  return true;
}

void StagingArea::admit_graph(moe::Engine& engine, int rounds) noexcept {
  {
    const std::lock_guard lock(admission_mutex_);
    if (!is_abandoned() && admitted_rounds_ == 0 && flags().vacated.load() != 0) {
      admitted_rounds_ = rounds;
      return;
    }
    is_abandoned_.store(true);
  }
  try {
    throw invalid_argument(
        "two graphs ran at once, although graphs_share_staging promised that none would: capture them again");
  } catch (...) {
    link_.record_failure(std::current_exception());
  }
  wait(&engine);  // The other graph's round must not write over the NaN.
  close(true);
}

void StagingArea::start(moe::Engine* engine, const Request& request) noexcept {
  const std::lock_guard lock(admission_mutex_);
  if (is_abandoned()) return spoil_output(half_);  // Whoever abandoned it may not have done this yet.
  if (admitted_rounds_ > 0) {
    --admitted_rounds_;
    flags().vacated.store(0);
  }
  round_.engine = engine;
  round_.request = request;
  try {
    if (engine == nullptr) runtime::throw_shut_down();
    engine->pool().post(round_);
  } catch (...) {
    finish_round(std::current_exception());
  }
}

void StagingArea::wait(moe::Engine* engine) const noexcept {
  if (engine != nullptr) engine->pool().wait(round_);
}

bool StagingArea::RoundJob::next_phase(runtime::Phase& phase) {
  if (forward_) return forward_->next_phase(phase);
  const moe::SlotFilter filter{request.deferred_experts, is_deferred_};
  if (is_deferred_) {
    Batch batch = area_.batch_in(area_.deferred_copy_.data(), request);
    batch.output = area_.deferred_sum();
    return forward_
        .emplace(engine->workspace(), layer->computation(), batch, moe::CallOptions{.filter = filter}, &*view)
        .next_phase(phase);
  }
  layer = request.layer.lock();
  if (!layer) throw invalid_argument("its layer had been destroyed");
  if (request.adds_deferred && !area_.has_deferred_sum_) throw other_error("the experts deferred to it had failed");
  const float* addend = request.adds_deferred ? area_.deferred_sum() : nullptr;
  return forward_
      .emplace(engine->workspace(), layer->computation(), area_.batch_in(area_.memory_, request),
               moe::CallOptions{.filter = filter, .addend = addend})
      .next_phase(phase);
}

void StagingArea::RoundJob::on_end(const std::exception_ptr& error) noexcept {
  if (forward_ && !is_deferred_ && !error && request.deferred_experts > 0)
    area_.deferred_.view.emplace(forward_->view());
  if (forward_) forward_->end(*this, error);
  forward_.reset();
  view.reset();
  area_.has_deferred_sum_ = is_deferred_ && !error;
  if (!is_deferred_) {
    area_.finish_round(error);
  } else if (error) {
    area_.link_.record_failure(error);
  }
  layer.reset();
}

// The deferred job is queued before the stream is released, so it runs before the round that adds its sum.
void StagingArea::defer() {
  const StagingLayout layout(round_.request, half_);
  std::memcpy(deferred_copy_.data() + layout.hidden_states, memory_ + layout.hidden_states,
              StagingLayout::half_bytes(round_.request));
  deferred_.engine = round_.engine;
  deferred_.request = round_.request;
  deferred_.layer = round_.layer;
  round_.engine->pool().post(deferred_);
}

void StagingArea::finish_round(std::exception_ptr error) noexcept {
  const Request& request = round_.request;
  try {
    if (!error && request.deferred_experts > 0) defer();
  } catch (...) {
    deferred_.view.reset();
    deferred_.layer.reset();
    error = std::current_exception();
  }
  if (error) {
    link_.record_failure(error);
    spoil_output(array_bytes(request.tokens, request.hidden_size, moe::element_bytes(request.output_type)));
  }
  flags().done.store(1);
}

// All ones is NaN in f32, bf16 and f16 alike.
void StagingArea::spoil_output(std::size_t bytes) noexcept { std::memset(memory_ + sizeof(Flags), 0xFF, bytes); }

void StagingArea::close(bool spoil) noexcept {
  if (spoil) spoil_output(half_);
  flags().closed.store(1);
}

}  // namespace hostmoe::cuda
