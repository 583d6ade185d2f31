#include "cpu_backend/cuda/bridge.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "cpu_backend/moe/call/elements.hpp"
#include "cpu_backend/moe/validate.hpp"
#include "hostmoe/error.hpp"
#include "kernels/rounding.hpp"

// Present in programs that run under LeakSanitizer.
extern "C" [[gnu::weak, gnu::visibility("default")]] void __lsan_ignore_object(const void* object);  // NOLINT

namespace hostmoe::cuda {
namespace {

constexpr int kMaxStagingTokens = 1 << 20;

DeviceAddress address_of(Driver& driver, const void* array, std::string_view name) {
  const DeviceAddress address = driver.device_address(array);
  if (address == 0)
    throw Error(ErrorKind::invalid_argument,
                fmt::format("{} must be device or pinned memory that the stream's GPU can reach", name));
  return address;
}

// The bytes of the request's inputs, in the order of a Batch.
std::array<std::uint64_t, 3> input_bytes(const Request& request) {
  const auto tokens = static_cast<std::uint64_t>(request.tokens);
  return {tokens * request.hidden_size * moe::element_bytes(request.hidden_type),
          tokens * request.top_k * moe::element_bytes(request.id_type),
          tokens * request.top_k * moe::element_bytes(request.weight_type)};
}

std::uint64_t output_bytes(const Request& request) {
  return moe::element_bytes(request.output_type) * request.tokens * request.hidden_size;
}

Booking* awaiting_join(Device& device, const Destination& destination, const Bridge::LayerPointer& layer) {
  return device.find(destination, [&](const Booking& booking) {
    return booking.state == Booking::State::enqueued && !booking.request->layer.owner_before(layer) &&
           !layer.owner_before(booking.request->layer);
  });
}

// A deferred sum goes to the call that follows its join, in the same graph if any. Anything else would misplace it.
void check_deferral_order(Device& device, const Destination& destination, Handle stream) {
  const auto defers_unjoined = [](const Booking& held) {
    return held.state == Booking::State::enqueued && held.request->deferred_experts > 0;
  };
  if (device.find(destination, defers_unjoined) != nullptr) {
    throw Error(ErrorKind::invalid_argument,
                "the stream's previous call defers experts: join it before enqueuing another");
  }
  Booking* stranded = device.find([&](const Booking& held) {
    return held.state == Booking::State::deferring && held.stream == stream &&
           held.destination.capture != destination.capture;
  });
  if (stranded != nullptr) {
    stranded->state = Booking::State::free;
    throw Error(
        ErrorKind::invalid_argument,
        "the stream's previous call deferred experts across the start or end of a capture, and they are dropped; "
        "the last layer before either must defer none");
  }
}

}  // namespace

Bridge::Bridge(moe::Engine& engine, const BackendOptions& options)
    : engine_(engine),
      wanted_(options.handoff),
      staging_tokens_(options.staging_tokens),
      shared_(std::make_unique<Shared>(engine)) {
  if (staging_tokens_ < 1 || staging_tokens_ > kMaxStagingTokens) {
    throw Error(ErrorKind::invalid_argument,
                fmt::format("staging_tokens must be between 1 and {}, not {}", kMaxStagingTokens, staging_tokens_));
  }
}

Bridge::~Bridge() {
  if (!still_referenced_) return;
  const void* kept = shared_.release();  // see Shared
  if (__lsan_ignore_object != nullptr) __lsan_ignore_object(kept);
}

Driver& Bridge::driver() {
  if (!driver_) driver_ = Driver::open();
  return *driver_;
}

Device& Bridge::device_of(Handle context) {
  for (Context& known : shared_->contexts) {
    if (known.device.context() == context) return known.device;
  }
  Doorbell& doorbell = *this;
  Context& added =
      shared_->contexts.emplace_back(driver(), shared_->link, doorbell, context, wanted_, newest_context_.load());
  newest_context_.store(&added);
  if (wanted_ == Handoff::automatic && added.device.signalling().kind == Handoff::host_functions) {
    engine_.warn("the CUDA driver does not run stream memory operations: each layer pays for two host functions");
  }
  return added.device;
}

Handoff Bridge::probe(int device) {
  const std::lock_guard lock(mutex_);
  Handle context = driver().retain_primary_context(device);
  const auto release = [&](Handle /*context*/) { driver_->release_primary_context(device); };
  const std::unique_ptr<void, decltype(release)> retained(context, release);
  const ContextScope scope(*driver_, context);
  return choose_signalling(*driver_, wanted_).kind;
}

int Bridge::answer() noexcept {
  int started = 0;
  for (Context* context = newest_context_.load(); context != nullptr; context = context->older) {
    started += context->device.answer(engine_);
  }
  return started;
}

void Bridge::report_failure() {
  const std::exception_ptr failure = shared_->link.take_failure();
  if (!failure) return;
  try {
    std::rethrow_exception(failure);
  } catch (const std::exception& error) {
    const auto* ours = dynamic_cast<const Error*>(&error);
    throw Error(ours != nullptr ? ours->kind() : ErrorKind::other,
                fmt::format("a batch on a CUDA stream failed, and its output is NaN: {}", error.what()));
  }
}

Booking& Bridge::booking_for(Device& device, const Destination& destination, Handle stream, Request& request,
                             std::int64_t all_tokens) {
  Booking* deferring =
      device.find(destination, [](const Booking& held) { return held.state == Booking::State::deferring; });
  if (deferring == nullptr) return device.book(destination, stream, StagingLayout::half_bytes(request));
  deferring->state = Booking::State::free;
  const Request& before = *deferring->request;
  if (before.tokens != all_tokens || before.top_k != request.top_k || before.hidden_size != request.hidden_size ||
      StagingLayout::half_bytes(request) > deferring->area.half()) {
    throw Error(
        ErrorKind::invalid_argument,
        fmt::format(
            "the stream's previous call deferred experts for {} tokens (top-{} of {}, hidden size {}), which do "
            "not fit this call and are now dropped; a model's last layer must defer none",
            before.tokens, before.top_k, before.experts, before.hidden_size));
  }
  request.adds_deferred = true;
  return *deferring;
}

void Bridge::enqueue(const LayerPointer& layer, const Batch& batch, Handle stream, const StreamCallOptions& options) {
  report_failure();
  moe::validate(batch);
  if (batch.tokens > 0 && (options.deferred_experts < 0 || options.deferred_experts > batch.top_k)) {
    throw Error(ErrorKind::invalid_argument, fmt::format("deferred_experts must be between 0 and top_k ({}), not {}",
                                                         batch.top_k, options.deferred_experts));
  }
  const std::lock_guard lock(mutex_);
  if (shut_down_) runtime::throw_shut_down();
  Handle context = driver().context_of(stream);
  const ContextScope scope(*driver_, context);
  const Destination destination = driver_->destination_of(context, stream);
  Device& device = device_of(context);
  if (awaiting_join(device, destination, layer) != nullptr)
    throw Error(ErrorKind::invalid_argument, "this layer already has a batch on the stream: join it first");

  check_deferral_order(device, destination, stream);

  std::array<DeviceAddress, 3> inputs{};
  DeviceAddress mask = 0;
  DeviceAddress output = 0;
  if (batch.tokens > 0) {
    inputs = {address_of(*driver_, batch.hidden_states.data, "hidden_states"),
              address_of(*driver_, batch.expert_ids.data, "expert_ids"),
              address_of(*driver_, batch.router_weights.data, "router_weights")};
    if (batch.skipped_experts != nullptr) mask = address_of(*driver_, batch.skipped_experts, "skipped_experts");
    output = address_of(*driver_, batch.output.data, "output");
  }
  const std::int64_t chunks = std::max<std::int64_t>(divide_up<std::int64_t>(batch.tokens, staging_tokens_), 1);
  Request request{.layer = layer,
                  .tokens = static_cast<int>(divide_up(batch.tokens, chunks)),
                  .top_k = batch.top_k,
                  .hidden_size = layer->hidden_size(),
                  .experts = layer->experts(),
                  .has_mask = mask != 0,
                  .hidden_type = batch.hidden_states.type,
                  .id_type = batch.expert_ids.type,
                  .weight_type = batch.router_weights.type,
                  .output_type = batch.output.type,
                  .deferred_experts = chunks == 1 && batch.tokens > 0 ? options.deferred_experts : 0};
  Booking& booking = booking_for(device, destination, stream, request, batch.tokens);
  request.area = &booking.area;
  booking.output = output;

  // Later work on the stream may overwrite the inputs, so all chunks are staged now. Each but the last is also
  // finished, to free the area for the next.
  for (std::int64_t left = batch.tokens; true; left -= request.tokens) {
    request.tokens = static_cast<int>(std::min<std::int64_t>(request.tokens, left));
    enqueue_start(device, booking, stream, booking.area.remember(request), inputs, mask);
    if (left == request.tokens) return;
    enqueue_finish(device, booking, stream);
    std::ranges::transform(inputs, input_bytes(request), inputs.begin(), std::plus<>());
    booking.output += output_bytes(request);
  }
}

void Bridge::enqueue_start(Device& device, Booking& booking, Handle stream, const Request& request,
                           std::span<const DeviceAddress, 3> inputs, DeviceAddress mask) {
  booking.request = &request;
  booking.joined = false;
  if (request.tokens > 0) {
    const DeviceAddress base = booking.area.address();
    const StagingLayout layout(request, booking.area.half());
    const std::array<std::uint64_t, 3> bytes = input_bytes(request);
    const std::array copies = {Copy{base + layout.hidden_states, inputs[0], bytes[0]},
                               Copy{base + layout.expert_ids, inputs[1], bytes[1]},
                               Copy{base + layout.router_weights, inputs[2], bytes[2]},
                               Copy{base + layout.skipped_experts, mask, static_cast<std::uint64_t>(request.experts)}};
    driver_->enqueue_copies(stream, device.copy_kernel(), std::span(copies).first(mask != 0 ? 4 : 3));
    device.signalling().enqueue_signal(*driver_, stream, request);
    // The round is announced before the wait is enqueued, so a waiting stream never depends on this thread.
    if (booking.graph != nullptr) {
      booking.graph->rounds.fetch_add(1);
    } else {
      ++booking.rounds_enqueued;
      if (device.signalling().needs_watcher) engine_.pool().expect(*this, 1);
    }
  }
  booking.state = Booking::State::enqueued;
}

void Bridge::enqueue_finish(Device& device, Booking& booking, Handle stream) {
  const Request& request = *booking.request;
  if (request.tokens == 0) return;
  const DeviceAddress staged = booking.area.address() + StagingLayout(request, booking.area.half()).output;
  device.signalling().enqueue_wait(*driver_, stream, booking.area);
  driver_->enqueue_copies(stream, device.copy_kernel(),
                          std::array{Copy{booking.output, staged, output_bytes(request)}});
}

// Failures are reported last, so that the output is delivered, or filled with NaN, in any case.
void Bridge::join(const LayerPointer& layer, Handle stream) {
  {
    const std::lock_guard lock(mutex_);
    Handle context = driver().context_of(stream);
    const ContextScope scope(*driver_, context);
    const Destination destination = driver_->destination_of(context, stream);
    const auto known =
        std::ranges::find(shared_->contexts, context, [](const Context& each) { return each.device.context(); });
    Booking* booking = known != shared_->contexts.end() ? awaiting_join(known->device, destination, layer) : nullptr;
    if (booking != nullptr) {
      enqueue_finish(known->device, *booking, stream);
      booking->state = booking->request->deferred_experts > 0 ? Booking::State::deferring : Booking::State::free;
      if (booking->graph == nullptr) driver_->record(booking->last_join, stream);
      booking->joined = true;
    }
    if (shut_down_) runtime::throw_shut_down();
    if (booking == nullptr) {
      throw Error(
          ErrorKind::invalid_argument,
          "this layer has no batch to join: enqueue and join must use the same stream, and the same capture if any");
    }
  }
  report_failure();
}

void Bridge::shut_down_with_workers() noexcept {
  const std::lock_guard lock(mutex_);
  shut_down_ = true;
  shared_->link.sever([this] { engine_.pool().shut_down(); });
  // Every stream is released before the first CUDA call, which might wait for one.
  for (Context& context : shared_->contexts) context.device.release_streams();
  for (Context& context : shared_->contexts) {
    if (!context.device.try_to_free()) still_referenced_ = true;
  }
}

}  // namespace hostmoe::cuda
