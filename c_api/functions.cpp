// The C interface's handles and functions. No exception gets past them.
#include <algorithm>
#include <memory>
#include <new>
#include <string_view>
#include <vector>

#include "c_api/structs.hpp"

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
};

struct hostmoe_future {
  hostmoe::Future future;
};

namespace {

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
    case other: break;
  }
  return HOSTMOE_FAILED;
}

template <class Action>
hostmoe_status attempt(hostmoe_error* error, Action action) noexcept {
  try {
    action();
    return HOSTMOE_OK;
  } catch (const hostmoe::c_api::Cancelled& cancelled) {
    return fail(HOSTMOE_CANCELLED, cancelled.what(), error);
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
    return required(backend, "backend")->backend.load(experts, read(options));
  });
}

void hostmoe_layer_destroy(hostmoe_layer* layer) { delete layer; }

int32_t hostmoe_layer_expert_count(const hostmoe_layer* layer) {
  return layer != nullptr ? layer->layer.expert_count() : 0;
}

int32_t hostmoe_layer_hidden_size(const hostmoe_layer* layer) {
  return layer != nullptr ? layer->layer.hidden_size() : 0;
}

hostmoe_status hostmoe_layer_forward(const hostmoe_layer* layer, const hostmoe_batch* batch, hostmoe_error* error) {
  return attempt(error, [&] { required(layer, "layer")->layer.forward(read(batch)); });
}

hostmoe_status hostmoe_layer_submit(const hostmoe_layer* layer, const hostmoe_batch* batch, hostmoe_future** future,
                                    hostmoe_error* error) {
  return create(future, error, [&] { return required(layer, "layer")->layer.submit(read(batch)); });
}

int hostmoe_future_ready(const hostmoe_future* future) { return future == nullptr || future->future.ready() ? 1 : 0; }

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
  return attempt(error, [&] {
    required(layer, "layer")->layer.fetch({count > 0 ? required(experts, "experts") : nullptr, count});
  });
}

hostmoe_status hostmoe_layer_join(const hostmoe_layer* layer, void* stream, hostmoe_error* error) {
  return attempt(error, [&] { required(layer, "layer")->layer.join(hostmoe::Stream(stream)); });
}
