#include "integrations/llama/buffer.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <forward_list>
#include <vector>

namespace hostmoe::llama {
namespace {

struct Buffer {
  void* memory;  // untouched, and so not resident, where weights are packed or a whole layer's steps are skipped
  std::forward_list<Weights> weights{};
  LayerCache layers{};
};

std::atomic<std::uint64_t> writes_to_constants;

Buffer& state(ggml_backend_buffer_t buffer) { return *static_cast<Buffer*>(buffer->context); }

void note_write(ggml_backend_buffer_t buffer) {
  if (buffer->usage != GGML_BACKEND_BUFFER_USAGE_COMPUTE) ++writes_to_constants;
}

void free_buffer(ggml_backend_buffer_t buffer) {
  munmap(state(buffer).memory, buffer->size);
  delete &state(buffer);
}

ggml_status init_tensor(ggml_backend_buffer_t buffer, ggml_tensor* tensor) {
  if (buffer->usage != GGML_BACKEND_BUFFER_USAGE_COMPUTE && Weights::can_pack(*tensor)) {
    tensor->extra = &state(buffer).weights.emplace_front(*tensor, Weights::Owner::hostmoe);
  }
  return GGML_STATUS_SUCCESS;
}

// ggml gives these two no way to fail. An exception reaches llama.cpp's loader, which reports it.
void set_tensor(ggml_backend_buffer_t buffer, ggml_tensor* tensor, const void* data, std::size_t offset,
                std::size_t size) {
  note_write(buffer);
  const std::span bytes(static_cast<const std::byte*>(data), size);
  if (Weights* weights = packed_weights_of(owner_of(tensor))) return weights->write(tensor->view_offs + offset, bytes);
  std::ranges::copy(bytes, static_cast<std::byte*>(tensor->data) + offset);
}

void get_tensor(ggml_backend_buffer_t /*buffer*/, const ggml_tensor* tensor, void* data, std::size_t offset,
                std::size_t size) {
  const std::span bytes(static_cast<std::byte*>(data), size);
  if (Weights* weights = packed_weights_of(owner_of(tensor))) return weights->read(tensor->view_offs + offset, bytes);
  std::copy_n(static_cast<const std::byte*>(tensor->data) + offset, size, bytes.begin());
}

void memset_tensor(ggml_backend_buffer_t buffer, ggml_tensor* tensor, std::uint8_t value, std::size_t offset,
                   std::size_t size) {
  set_tensor(buffer, tensor, std::vector(size, value).data(), offset, size);
}

void clear(ggml_backend_buffer_t buffer, std::uint8_t value) {
  note_write(buffer);
  for (Weights& weights : state(buffer).weights) weights.reset();
  std::fill_n(static_cast<std::uint8_t*>(state(buffer).memory), buffer->size, value);
}

ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t type, std::size_t size) {
  void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) return nullptr;
  madvise(memory, size, MADV_NOHUGEPAGE);  // a bias would make 2 MB of its neighbours' room resident
  ggml_backend_buffer_i functions{};
  functions.free_buffer = free_buffer;
  functions.get_base = [](ggml_backend_buffer_t buffer) { return state(buffer).memory; };
  functions.init_tensor = init_tensor;
  functions.memset_tensor = memset_tensor;
  functions.set_tensor = set_tensor;
  functions.get_tensor = get_tensor;
  functions.clear = clear;
  return ggml_backend_buffer_init(type, functions, new Buffer{memory}, size);
}

}  // namespace

ggml_backend_buffer_type make_buffer_type(ggml_backend_dev_t device) {
  ggml_backend_buffer_type type{};
  type.iface.get_name = [](ggml_backend_buffer_type_t) { return kDeviceName; };
  type.iface.alloc_buffer = allocate;
  type.iface.get_alignment = [](ggml_backend_buffer_type_t) { return std::size_t{64}; };  // as ggml's CPU buffers
  type.device = device;
  return type;
}

bool is_ours(ggml_backend_buffer_type_t type) { return type->iface.alloc_buffer == allocate; }
bool is_ours(const ggml_tensor& tensor) { return tensor.buffer != nullptr && is_ours(tensor.buffer->buft); }

std::uint64_t constants_version() { return writes_to_constants; }

Weights* packed_weights_of(const ggml_tensor& tensor) {
  return is_ours(tensor) ? static_cast<Weights*>(tensor.extra) : nullptr;
}

LayerCache& layers_in_our(ggml_backend_buffer_t buffer) { return state(buffer).layers; }

}  // namespace hostmoe::llama
