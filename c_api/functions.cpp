// The C interface's handles and functions. No exception gets past them.
#include <algorithm>
#include <memory>
#include <new>
#include <string_view>
#include <vector>

#include "base/errors.hpp"
#include "c_api/structs.hpp"
#include "cpu_backend/runtime/thread_state.hpp"

struct hostmoe_backend {
  hostmoe::Backend backend;
};

struct hostmoe_checkpoint {
  hostmoe::Checkpoint checkpoint;
  std::vector<int> layers = checkpoint.layers();
  int top_k = checkpoint.top_k().value_or(0);
};

struct hostmoe_layer {
  hostmoe::Layer layer;
  std::optional<hostmoe::Activation> activation{};  // Its checkpoint may not open without this.
  bool includes_router_scales = false;
};

struct hostmoe_future {
  hostmoe::Future future;
};

namespace {

using hostmoe::c_api::array;
using hostmoe::c_api::read;
using hostmoe::c_api::required;

// A long message loses whole UTF-8 characters from its start, where the path is: the cause comes last.
hostmoe_status fail(hostmoe_status status, std::string_view message, hostmoe_error* error) noexcept {
  if (error == nullptr) return status;
  if (message.size() >= sizeof(error->message)) {
    message.remove_prefix(message.size() - (sizeof(error->message) - 1));
    while (!message.empty() && (static_cast<unsigned char>(message.front()) & 0xC0U) == 0x80U) message.remove_prefix(1);
  }
  *std::ranges::copy(message, error->message).out = '\0';
  return status;
}

hostmoe_status status_of(hostmoe::ErrorKind kind) {
  using enum hostmoe::ErrorKind;
  switch (kind) {
    case invalid_argument: return HOSTMOE_INVALID_ARGUMENT;
    case bad_file: return HOSTMOE_BAD_FILE;
    case unsupported: return HOSTMOE_UNSUPPORTED;
    case unknown_architecture: return HOSTMOE_UNKNOWN_ARCHITECTURE;
    case out_of_memory: return HOSTMOE_OUT_OF_MEMORY;
    case shut_down: return HOSTMOE_SHUT_DOWN;
    case cancelled: return HOSTMOE_CANCELLED;
    case other: break;
  }
  return HOSTMOE_FAILED;
}

template <class Action>
hostmoe_status attempt(hostmoe_error* error, Action action) noexcept {
  const hostmoe::runtime::NoThreadCancel no_cancel;  // Its unwinding would end the process here.
  try {
    action();
    return HOSTMOE_OK;
  } catch (const hostmoe::Error& thrown) {
    return fail(status_of(thrown.kind()), thrown.what(), error);
  } catch (const std::bad_alloc&) {
    return fail(HOSTMOE_OUT_OF_MEMORY, "out of memory", error);
  } catch (const std::exception& exception) {
    return fail(HOSTMOE_FAILED, exception.what(), error);
  } catch (...) {
    return fail(HOSTMOE_FAILED, "a callback threw an exception", error);
  }
}

template <class Handle, class Make>
hostmoe_status create(Handle** handle, hostmoe_error* error, Make make) noexcept {
  return attempt(error, [&] {
    *required(handle, "the place for the new handle") = nullptr;
    *handle = new Handle{make()};  // NOLINT(bugprone-unhandled-exception-at-new): attempt handles it
  });
}

}  // namespace

const char* hostmoe_version() { return HOSTMOE_VERSION; }

hostmoe_status hostmoe_backend_create(const hostmoe_backend_options* options, hostmoe_backend** backend,
                                      hostmoe_error* error) {
  return create(backend, error, [&] { return hostmoe::Backend(read(options)); });
}

void hostmoe_backend_destroy(hostmoe_backend* backend) { delete backend; }

hostmoe_status hostmoe_backend_shut_down(hostmoe_backend* backend, int cancel, hostmoe_error* error) {
  return attempt(error, [&] {
    hostmoe::Backend& ending = required(backend, "backend")->backend;
    cancel != 0 ? ending.cancel_and_shut_down() : ending.shut_down();
  });
}

hostmoe_status hostmoe_backend_counters(const hostmoe_backend* backend, hostmoe_counters* counters,
                                        hostmoe_error* error) {
  return attempt(error, [&] { hostmoe::c_api::write(required(backend, "backend")->backend.counters(), counters); });
}

hostmoe_status hostmoe_backend_start_trace(hostmoe_backend* backend, hostmoe_error* error) {
  return attempt(error, [&] { required(backend, "backend")->backend.start_trace(); });
}

hostmoe_status hostmoe_backend_stop_trace(hostmoe_backend* backend, void (*receive)(void*, const char*), void* context,
                                          hostmoe_error* error) {
  return attempt(error, [&] {
    required(receive, "receive")(context, required(backend, "backend")->backend.stop_trace().c_str());
  });
}

hostmoe_status hostmoe_backend_check_streams(const hostmoe_backend* backend, hostmoe_error* error) {
  return attempt(error, [&] { required(backend, "backend")->backend.check_streams(); });
}

hostmoe_status hostmoe_checkpoint_open(const char* path, hostmoe_checkpoint** checkpoint, hostmoe_error* error) {
  return create(checkpoint, error, [&] { return hostmoe::Checkpoint::open(required(path, "path")); });
}

void hostmoe_checkpoint_destroy(hostmoe_checkpoint* checkpoint) { delete checkpoint; }

const int32_t* hostmoe_checkpoint_layers(const hostmoe_checkpoint* checkpoint, size_t* count) {
  if (count != nullptr) *count = checkpoint != nullptr ? checkpoint->layers.size() : 0;
  return checkpoint != nullptr ? checkpoint->layers.data() : nullptr;
}

int32_t hostmoe_checkpoint_top_k(const hostmoe_checkpoint* checkpoint) {
  return checkpoint != nullptr ? checkpoint->top_k : 0;
}

hostmoe_status hostmoe_checkpoint_tensors(const hostmoe_checkpoint* checkpoint, int32_t layer, int32_t expert,
                                          void (*receive)(void*, const hostmoe_tensor*), void* context,
                                          hostmoe_error* error) {
  return attempt(error, [&] {
    for (const hostmoe::StoredTensor& stored : required(checkpoint, "checkpoint")->checkpoint.tensors(layer, expert)) {
      const hostmoe_tensor tensor{sizeof(hostmoe_tensor), stored.name.c_str(), stored.type.c_str(), stored.shape.data(),
                                  stored.shape.size(),    stored.bytes.data(), stored.bytes.size()};
      required(receive, "receive")(context, &tensor);
    }
  });
}

hostmoe_status hostmoe_layer_load(hostmoe_backend* backend, const hostmoe_experts* experts,
                                  const hostmoe_layer_options* options, hostmoe_layer** layer, hostmoe_error* error) {
  return create(layer, error, [&] { return required(backend, "backend")->backend.load(read(experts), read(options)); });
}

hostmoe_status hostmoe_layer_load_checkpoint(hostmoe_backend* backend, const hostmoe_checkpoint* checkpoint,
                                             int32_t index, const hostmoe_activation* activation,
                                             const hostmoe_layer_options* options, hostmoe_layer** layer,
                                             hostmoe_error* error) {
  return create(layer, error, [&] {
    const hostmoe::Experts experts = required(checkpoint, "checkpoint")->checkpoint.experts(index, read(activation));
    return hostmoe_layer{required(backend, "backend")->backend.load(experts, read(options)), read(activation),
                         experts.includes_router_scales};
  });
}

void hostmoe_layer_destroy(hostmoe_layer* layer) { delete layer; }

hostmoe_status hostmoe_layer_drop_experts(hostmoe_layer* layer, const int32_t* experts, size_t count,
                                          hostmoe_error* error) {
  return attempt(error, [&] { required(layer, "layer")->layer.drop_experts(array(experts, count, "experts")); });
}

hostmoe_status hostmoe_layer_load_experts(hostmoe_layer* layer, const hostmoe_experts* source, const int32_t* experts,
                                          size_t count, hostmoe_error* error) {
  return attempt(error,
                 [&] { required(layer, "layer")->layer.load_experts(read(source), array(experts, count, "experts")); });
}

hostmoe_status hostmoe_layer_load_checkpoint_experts(hostmoe_layer* layer, const hostmoe_checkpoint* checkpoint,
                                                     int32_t index, const int32_t* experts, size_t count,
                                                     hostmoe_error* error) {
  return attempt(error, [&] {
    const hostmoe::Experts source =
        required(checkpoint, "checkpoint")->checkpoint.experts(index, required(layer, "layer")->activation);
    layer->layer.load_experts(source, array(experts, count, "experts"));
  });
}

hostmoe_status hostmoe_layer_expert_hits(hostmoe_layer* layer, uint64_t* hits, size_t count, int reset,
                                         hostmoe_error* error) {
  return attempt(error, [&] {
    if (count != static_cast<size_t>(required(layer, "layer")->layer.expert_count()))
      throw hostmoe::invalid_argument("count must be the layer's expert count");
    uint64_t* out = required(hits, "hits");
    std::ranges::copy(reset != 0 ? layer->layer.reset_expert_hits() : layer->layer.expert_hits(), out);
  });
}

hostmoe_status hostmoe_layer_counters(const hostmoe_layer* layer, hostmoe_counters* counters, hostmoe_error* error) {
  return attempt(error, [&] { hostmoe::c_api::write(required(layer, "layer")->layer.counters(), counters); });
}

int32_t hostmoe_layer_expert_count(const hostmoe_layer* layer) {
  return layer != nullptr ? layer->layer.expert_count() : 0;
}

int32_t hostmoe_layer_hidden_size(const hostmoe_layer* layer) {
  return layer != nullptr ? layer->layer.hidden_size() : 0;
}

int hostmoe_layer_includes_router_scales(const hostmoe_layer* layer) {
  return layer != nullptr && layer->includes_router_scales ? 1 : 0;
}

int32_t hostmoe_layer_layout(const hostmoe_layer* layer) {
  return static_cast<int32_t>(layer != nullptr ? layer->layer.layout() : hostmoe::Layout::automatic);
}

hostmoe_status hostmoe_layer_forward(const hostmoe_layer* layer, const hostmoe_batch* batch, hostmoe_error* error) {
  return attempt(error, [&] { required(layer, "layer")->layer.forward(read(batch)); });
}

hostmoe_status hostmoe_layer_submit(const hostmoe_layer* layer, const hostmoe_batch* batch, hostmoe_future** future,
                                    hostmoe_error* error) {
  return create(future, error, [&] { return required(layer, "layer")->layer.submit(read(batch)); });
}

int hostmoe_future_ready(const hostmoe_future* future) { return future == nullptr || future->future.ready() ? 1 : 0; }

int hostmoe_future_wait_for(const hostmoe_future* future, int64_t nanoseconds) {
  return future == nullptr || future->future.wait_for(std::chrono::nanoseconds(nanoseconds)) ? 1 : 0;
}

hostmoe_status hostmoe_future_cancel(const hostmoe_future* future, hostmoe_error* error) {
  return attempt(error, [&] { required(future, "future")->future.cancel(); });
}

hostmoe_status hostmoe_future_wait(hostmoe_future* future, hostmoe_error* error) {
  const std::unique_ptr<hostmoe_future> owned(future);
  return attempt(error, [&] { required(future, "future")->future.wait(); });
}

hostmoe_status hostmoe_layer_enqueue(const hostmoe_layer* layer, const hostmoe_batch* batch, void* stream,
                                     hostmoe_error* error) {
  return attempt(error, [&] {
    hostmoe::StreamCallOptions options;
    const hostmoe::Batch arrays = read(batch, &options);
    required(layer, "layer")->layer.enqueue(arrays, hostmoe::Stream(stream), options);
  });
}

hostmoe_status hostmoe_layer_fetch(const hostmoe_layer* layer, const int32_t* experts, size_t count,
                                   hostmoe_error* error) {
  return attempt(error, [&] { required(layer, "layer")->layer.fetch(array(experts, count, "experts")); });
}

hostmoe_status hostmoe_layer_expect(const hostmoe_layer* layer, const int32_t* experts, size_t count,
                                    hostmoe_error* error) {
  return attempt(error, [&] { required(layer, "layer")->layer.expect(array(experts, count, "experts")); });
}

hostmoe_status hostmoe_layer_join(const hostmoe_layer* layer, void* stream, hostmoe_error* error) {
  return attempt(error, [&] { required(layer, "layer")->layer.join(hostmoe::Stream(stream)); });
}

hostmoe_status hostmoe_layer_copy_bytes(const hostmoe_layer* layer, hostmoe_matrix_copy* copy, hostmoe_error* error) {
  return attempt(error, [&] {
    const hostmoe::CopyBytes bytes = required(layer, "layer")->layer.copy_bytes(read(copy, 1).front());
    copy->codes_bytes = bytes.codes;
    copy->scales_bytes = bytes.scales;
    copy->zero_points_bytes = bytes.zero_points;
  });
}

hostmoe_status hostmoe_layer_write_experts(const hostmoe_layer* layer, const hostmoe_matrix_copy* copies, size_t count,
                                           hostmoe_future** future, hostmoe_error* error) {
  return create(future, error, [&] { return required(layer, "layer")->layer.write_experts(read(copies, count)); });
}
