#include "integrations/llama/buffers.hpp"

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <tuple>

namespace hostmoe::llama {
namespace {

// An RPC server makes its tensors anew for each graph, so they are told by what they hold.
using WeightsKey = std::tuple<const void*, int, std::array<std::int64_t, 4>>;

struct Watched {
  Buffer stock;
  std::map<WeightsKey, Weights> weights{};
  LayerCache layers{};
};

struct WatchedBuffers {
  std::mutex mutex;
  std::map<Buffer*, Watched> known;
};

WatchedBuffers& watched_buffers() {
  static auto* all = new WatchedBuffers;  // A program may free its model after this library's destructors have run.
  return *all;
}

std::atomic<std::uint64_t> changes;

void free_buffer(Buffer* buffer) {
  Workers::stop_reading_ahead();
  std::unique_lock lock(watched_buffers().mutex);
  auto entry = watched_buffers().known.extract(buffer);
  lock.unlock();
  ++changes;
  const auto stock_free = entry.mapped().stock.free;
  entry = {};
  if (stock_free != nullptr) stock_free(buffer);
}

struct Access {
  const Buffer& stock;
  std::vector<Weights*> touched{};
};

Access access(Buffer* buffer, const std::byte* first, std::size_t size) {
  const std::lock_guard lock(watched_buffers().mutex);
  Watched& watched = watched_buffers().known.at(buffer);
  Access found{watched.stock};
  for (auto& [key, weights] : watched.weights) {
    const std::span<std::byte> own = weights.ggmls_bytes();
    if (first < own.data() + own.size() && own.data() < first + size) found.touched.push_back(&weights);
  }
  return found;
}

const std::byte* address_in(const Tensor* tensor, std::size_t offset) {
  return static_cast<const std::byte*>(tensor->data) + offset;
}

// ggml gives these functions no way to fail. An exception reaches llama.cpp, which reports it.
template <auto kFunction, class Value>
void write_tensor(Buffer* buffer, Tensor* tensor, Value value, std::size_t offset, std::size_t size) {
  const Access found = access(buffer, address_in(tensor, offset), size);
  for (Weights* weights : found.touched) weights->give_back(Weights::Reason::is_written);
  (found.stock.*kFunction)(buffer, tensor, value, offset, size);
  ++changes;
}

void read_tensor(Buffer* buffer, const Tensor* tensor, void* data, std::size_t offset, std::size_t size) {
  const std::byte* first = address_in(tensor, offset);
  const Access found = access(buffer, first, size);
  for (Weights* weights : found.touched) {
    const std::span<std::byte> own = weights->ggmls_bytes();
    if (first >= own.data() && first + size <= own.data() + own.size())
      return weights->read(first - own.data(), {static_cast<std::byte*>(data), size});
    weights->give_back(Weights::Reason::is_read_by_ggml);
  }
  found.stock.read(buffer, tensor, data, offset, size);
}

// The caller holds the mutex.
Watched& watch(Buffer* buffer) {
  const auto [entry, is_new] = watched_buffers().known.try_emplace(buffer, *buffer);
  if (is_new) {
    buffer->free = free_buffer;
    if (buffer->fill != nullptr) buffer->fill = write_tensor<&Buffer::fill>;
    if (buffer->write != nullptr) buffer->write = write_tensor<&Buffer::write>;
    if (buffer->read != nullptr) buffer->read = read_tensor;
  }
  return entry->second;
}

// An RPC server's buffers of weights are not marked as such, but a graph's own are marked as for computing.
bool is_host_weight(const Tensor& tensor) {
  constexpr int kForComputing = 2;
  return tensor.buffer != nullptr && tensor.data != nullptr && tensor.op() == Op::none &&
         ggml.backend_buffer_get_usage(tensor.buffer) != kForComputing && ggml.backend_buffer_is_host(tensor.buffer);
}

}  // namespace

Weights* weights_of(const Tensor& tensor) {
  if (!is_models_experts(tensor) || !is_host_weight(tensor)) return nullptr;
  const WeightsKey key{tensor.data, tensor.type, tensor.ne};
  const std::lock_guard lock(watched_buffers().mutex);
  auto& known = watch(tensor.buffer).weights;
  if (const auto found = known.find(key); found != known.end()) return &found->second;
  return Weights::can_hold(tensor) ? &known.try_emplace(key, tensor).first->second : nullptr;
}

LayerCache& layers_beside(const Tensor& tensor) {
  const std::lock_guard lock(watched_buffers().mutex);
  return watch(tensor.buffer).layers;
}

bool watch_biases(const Tensor& tensor) {
  if (!std::string_view(tensor.name).ends_with("exps.bias") || !is_host_weight(tensor)) return false;
  const std::lock_guard lock(watched_buffers().mutex);
  watch(tensor.buffer);
  return true;
}

std::uint64_t biases_version() { return changes; }

}  // namespace hostmoe::llama
