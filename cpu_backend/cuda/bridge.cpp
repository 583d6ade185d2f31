#include "cpu_backend/cuda/bridge.hpp"

#include <algorithm>
#include <array>

#include "base/errors.hpp"
#include "base/rounding.hpp"
#include "cpu_backend/moe/call/elements.hpp"
#include "cpu_backend/moe/validate.hpp"

// Present in programs that run under LeakSanitizer.
extern "C" [[gnu::weak, gnu::visibility("default")]] void __lsan_ignore_object(const void* object);  // NOLINT

namespace hostmoe::cuda {
namespace {

constexpr int kMaxStagingTokens = 1 << 20;

DeviceAddress address_of(Driver& driver, const Destination& destination, const void* array, std::string_view name) {
  const DeviceAddress address = driver.device_address(array);
  if (address != 0) return address;
  if (destination.graph != nullptr && driver.is_allocated_by(destination.graph, array))
    return reinterpret_cast<DeviceAddress>(array);
  throw invalid_argument("{} must be device or pinned memory that the stream's GPU can reach", name);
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

auto awaiting_join(Device& device, const Destination& destination, const Bridge::LayerPointer& layer) {
  return std::ranges::find_if(device.open_calls(), [&](const OpenCall& call) {
    return !call.joined && call.destination == destination && same_owner(call.request.layer, layer);
  });
}

// A deferred sum goes to the call that follows its join, in the same graph if any. Anything else would misplace it.
void check_deferral_order(Device& device, const Destination& destination) {
  const auto defers_unjoined = [&](const OpenCall& call) {
    return !call.joined && call.destination == destination && call.request.deferred_experts > 0;
  };
  if (std::ranges::any_of(device.open_calls(), defers_unjoined))
    throw invalid_argument("the stream's previous call defers experts: join it before enqueuing another");
  const auto is_stranded = [&](const OpenCall& call) {
    return call.joined && call.destination.has_stream_of(destination) &&
           call.destination.capture != destination.capture;
  };
  if (std::erase_if(device.open_calls(), is_stranded) > 0) {
    throw invalid_argument(
        "the stream's previous call deferred experts across the start or end of a capture, and they are dropped; "
        "the last layer before either must defer none");
  }
}

// A call continues in the area of one that has deferred a sum to it.
OpenCall open_call(Device& device, const Destination& destination, Request& request, std::int64_t all_tokens) {
  const auto deferring = std::ranges::find_if(
      device.open_calls(), [&](const OpenCall& call) { return call.joined && call.destination == destination; });
  if (deferring == device.open_calls().end()) return device.book(destination, StagingLayout::half_bytes(request));
  OpenCall call = *deferring;
  device.open_calls().erase(deferring);
  const Request& before = call.request;
  if (before.tokens != all_tokens || before.top_k != request.top_k || before.hidden_size != request.hidden_size ||
      StagingLayout::half_bytes(request) > call.booking->area.half()) {
    throw invalid_argument(
        "the stream's previous call deferred experts for {} tokens (top-{} of {}, hidden size {}), which do "
        "not fit this call and are now dropped; a model's last layer must defer none",
        before.tokens, before.top_k, before.experts, before.hidden_size);
  }
  request.adds_deferred = true;
  call.joined = false;
  return call;
}

void enqueue_start(Driver& driver, Device& device, OpenCall& call, const Request& request,
                   std::span<const DeviceAddress, 3> inputs, DeviceAddress mask) {
  call.request = request;
  if (request.tokens == 0) return;
  const DeviceAddress base = request.area->address();
  const StagingLayout layout(request, request.area->half());
  const std::array<std::uint64_t, 3> bytes = input_bytes(request);
  const std::array copies = {Copy{base + layout.hidden_states, inputs[0], bytes[0]},
                             Copy{base + layout.expert_ids, inputs[1], bytes[1]},
                             Copy{base + layout.router_weights, inputs[2], bytes[2]},
                             Copy{base + layout.skipped_experts, mask, static_cast<std::uint64_t>(request.experts)}};
  driver.enqueue_copies(call.destination.stream, device.copy_kernel(), std::span(copies).first(mask != 0 ? 4 : 3));
  device.signal(call);
}

void enqueue_finish(Driver& driver, Device& device, const OpenCall& call) {
  const Request& request = call.request;
  if (request.tokens == 0) return;
  const DeviceAddress staged = request.area->address() + StagingLayout(request, request.area->half()).output;
  device.signalling().enqueue_wait(driver, call.destination.stream, *request.area);
  driver.enqueue_copies(call.destination.stream, device.copy_kernel(),
                        std::array{Copy{call.output, staged, output_bytes(request)}});
}

}  // namespace

Bridge::Bridge(moe::Engine& engine, const BackendOptions& options)
    : engine_(engine),
      wanted_(settings::fill_in(options).options.handoff),
      staging_tokens_(options.staging_tokens),
      graphs_share_staging_(options.graphs_share_staging),
      shared_(std::make_unique<Shared>(engine)) {
  check_range("staging_tokens", staging_tokens_, 1, kMaxStagingTokens);
}

Bridge::~Bridge() {
  if (!still_referenced_) return;
  const void* kept = shared_.release();  // see Shared
  if (__lsan_ignore_object != nullptr) __lsan_ignore_object(kept);
}

Driver& Bridge::driver() {
  const std::lock_guard lock(mutex_);
  if (!driver_) driver_ = Driver::open();
  return *driver_;
}

Bridge::Context& Bridge::context_to_enqueue_on(Handle context) {
  const std::lock_guard lock(mutex_);
  if (shut_down_.load()) runtime::throw_shut_down();
  return shared_->contexts[context];
}

Bridge::Context* Bridge::known_context(Handle context) {
  const std::lock_guard lock(mutex_);
  const auto found = shared_->contexts.find(context);
  return found != shared_->contexts.end() ? &found->second : nullptr;
}

Handoff Bridge::probe(int device) {
  Handle context = driver().retain_primary_context(device);
  const auto release = [&](Handle /*context*/) { driver_->release_primary_context(device); };
  const std::unique_ptr<void, decltype(release)> retained(context, release);
  const ContextScope scope(*driver_, context);
  Device trial(*driver_, shared_->link, shared_->watch_list, wanted_, false);
  std::vector<Owner> none;
  trial.try_to_free(none);
  return trial.signalling().kind;
}

void Bridge::enqueue(const LayerPointer& layer, const Batch& batch, Handle stream, const StreamCallOptions& options) {
  report_failure();
  moe::validate(batch);
  if (batch.tokens > 0) check_range("deferred_experts", options.deferred_experts, 0, batch.top_k);
  if (shut_down_.load()) runtime::throw_shut_down();
  engine_.pool().leave_core_to_this_thread();
  if (!is_default_stream(stream)) return enqueue_in(driver().context_of(stream), layer, batch, stream, options);
  if (stream == nullptr) stream = kLegacyStream;
  Handle context = default_streams_.context_for_enqueue(driver(), layer, stream, batch);
  enqueue_in(context, layer, batch, stream, options);
  default_streams_.note_enqueued(*driver_, layer, stream, context);
}

void Bridge::enqueue_in(Handle context, const LayerPointer& layer, const Batch& batch, Handle stream,
                        const StreamCallOptions& options) {
  auto& [mutex, device, id, is_alive] = context_to_enqueue_on(context);
  const ContextScope scope(*driver_, context);
  // An owner may free CUDA memory. So it goes after the lock, but within the scope, where a capture allows that.
  std::vector<Owner> expired;
  const std::lock_guard lock(mutex);
  if (shut_down_.load()) runtime::throw_shut_down();
  const Destination destination = driver_->destination_of(stream);
  if (device && driver_->id_of(context) != id)
    throw invalid_argument("the GPU has been reset since this backend used it: make a new backend");
  if (!device) {
    id = driver_->id_of(context);
    device.emplace(*driver_, shared_->link, shared_->watch_list, wanted_, graphs_share_staging_);
    if (wanted_ == Handoff::automatic && device->signalling().kind == Handoff::host_functions) {
      engine_.warn("the CUDA driver does not run stream memory operations: each layer pays for two host functions");
    }
  }
  device->collect(expired);
  if (awaiting_join(*device, destination, layer) != device->open_calls().end())
    throw invalid_argument("this layer already has a batch on the stream: join it first");
  check_deferral_order(*device, destination);
  stage(*device, destination, layer, batch, options);
}

void Bridge::stage(Device& device, const Destination& destination, const LayerPointer& layer, const Batch& batch,
                   const StreamCallOptions& options) {
  std::array<DeviceAddress, 3> inputs{};
  DeviceAddress mask = 0;
  DeviceAddress output = 0;
  if (batch.tokens > 0) {
    inputs = {address_of(*driver_, destination, batch.hidden_states.data, "hidden_states"),
              address_of(*driver_, destination, batch.expert_ids.data, "expert_ids"),
              address_of(*driver_, destination, batch.router_weights.data, "router_weights")};
    if (batch.skipped_experts != nullptr)
      mask = address_of(*driver_, destination, batch.skipped_experts, "skipped_experts");
    output = address_of(*driver_, destination, batch.output.data, "output");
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
  OpenCall call = open_call(device, destination, request, batch.tokens);
  call.output = output;
  request.area = &call.booking->area;
  request.area->prepare_for(request);
  Device::keep(call, options.owner);

  // Later work on the stream may overwrite the inputs, so all chunks are staged now. Each but the last is also
  // finished, to free the area for the next.
  for (std::int64_t left = batch.tokens; true; left -= request.tokens) {
    request.tokens = static_cast<int>(std::min<std::int64_t>(request.tokens, left));
    enqueue_start(*driver_, device, call, request, inputs, mask);
    if (left == request.tokens) break;
    enqueue_finish(*driver_, device, call);
    std::ranges::transform(inputs, input_bytes(request), inputs.begin(), std::plus<>());
    call.output += output_bytes(request);
  }
  device.open_calls().push_back(std::move(call));
}

bool Bridge::try_to_join(Handle context, const LayerPointer& layer, Handle stream) {
  Context* known = known_context(context);
  if (known == nullptr) return false;
  const ContextScope scope(*driver_, context);
  const std::lock_guard lock(known->mutex);
  if (!known->device) return false;
  Device& device = *known->device;
  const auto call = awaiting_join(device, driver_->destination_of(stream), layer);
  if (call == device.open_calls().end()) return false;
  enqueue_finish(*driver_, device, *call);
  device.mark_joined(*call);
  call->joined = true;
  if (call->request.deferred_experts == 0) device.open_calls().erase(call);
  return true;
}

// Failures are reported last, so that the output is delivered, or filled with NaN, in any case.
void Bridge::join(const LayerPointer& layer, Handle stream) {
  if (stream == nullptr) stream = kLegacyStream;
  const bool is_default = is_default_stream(stream);
  Handle context =
      is_default ? default_streams_.context_for_join(driver(), layer, stream) : driver().context_of(stream);
  const bool joined = try_to_join(context, layer, stream);
  if (joined && is_default) default_streams_.note_joined(layer, stream, context);
  if (shut_down_.load()) runtime::throw_shut_down();
  if (!joined) {
    throw invalid_argument(
        "this layer has no batch to join: enqueue and join must use the same stream, and the same capture if any");
  }
  report_failure();
}

bool Bridge::try_to_free(Handle handle, Context& context) noexcept {
  try {
    const ContextScope scope(*driver_, handle);
    std::vector<Owner> expired;
    const std::lock_guard lock(context.mutex);
    return context.device->try_to_free(expired);
  } catch (const std::exception&) {
    return false;  // The driver itself is going, as it does at exit.
  }
}

void Bridge::shut_down_with_workers() noexcept {
  {
    const std::lock_guard lock(mutex_);
    shut_down_.store(true);  // No context is added from here on.
  }
  // Calls that have begun may need the workers to end. Later ones see the flag, and only a join still does anything.
  // Many programs reset the GPU before their backend goes, and that has freed the staging memory.
  for (auto& [handle, context] : shared_->contexts) {
    const std::lock_guard wait_for_call(context.mutex);
    context.is_alive = context.device && driver_->id_of(handle) == context.id;
  }
  shared_->link.sever([this] { engine_.pool().shut_down(); });
  // Every stream is released before the first CUDA call, and without a lock, since either might wait for a stream.
  for (auto& [handle, context] : shared_->contexts) {
    if (context.is_alive) context.device->release_streams();
  }
  for (auto& [handle, context] : shared_->contexts) {
    if (context.device && !(context.is_alive && try_to_free(handle, context))) still_referenced_ = true;
  }
}

}  // namespace hostmoe::cuda
