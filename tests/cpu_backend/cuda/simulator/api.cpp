// The driver API over a GPU made of threads, built as libcuda.so.1 so that it is loaded as the real one would be.
//
// It keeps the documented rules, and takes every liberty that they give a driver. Streams are asynchronous and in
// order. Host functions share one thread and may not call CUDA. A graph freezes values at capture. Allocating, freeing
// and loading wait for the device. The CPU cannot touch device memory, and pinned memory is limited. With
// HOSTMOE_SIMULATE_FAULT set, its stream memory operations have a fault: they are `refused`, or `uncapturable`, or a
// wait is `deaf` to what the CPU writes.
#include <array>
#include <atomic>
#include <bit>
#include <cstring>
#include <string_view>
#include <utility>

#include "tests/cpu_backend/cuda/simulator/controls.hpp"
#include "tests/cpu_backend/cuda/simulator/kernel.hpp"
#include "tests/cpu_backend/cuda/simulator/memory.hpp"
#include "tests/cpu_backend/cuda/simulator/streams.hpp"

using namespace hostmoe::simulator;

struct CUmod_st {
  CUcontext context;
  std::shared_ptr<Kernel> kernel;
};
struct CUgraphExec_st {
  std::shared_ptr<Recording> recording;
  Sequence::Mark last_launch{};
};
struct CUuserObject_st {
  std::shared_ptr<void> reference;
};

namespace {

constexpr int kDevices = 2;

std::atomic<int> host_functions_run{0};
std::atomic<std::size_t> largest_copy{SIZE_MAX};
std::atomic<std::chrono::nanoseconds> upload_byte_time;
std::atomic<std::size_t> snapshot_bytes{0};
thread_local std::vector<CUcontext> context_stack;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
thread_local bool in_callback = false;

// ThreadSanitizer knows it by its name.
[[gnu::noinline]] void take_snapshot(std::byte* to, const std::byte* from, std::size_t bytes) {
  std::memcpy(to, from, bytes);
}

Memory& memory() { return Memory::instance(); }

// Like the real driver's, these two last until the process ends.
CUcontext primary_context(int device) {
  static auto* const kContexts = new std::array<CUctx_st, kDevices>{{{0}, {1}}};
  return &kContexts->at(device);
}

Sequence& callback_thread() {
  static auto* const kThread = new Sequence;
  return *kThread;
}

Sequence::Mark call_back(CUhostFn function, void* argument) {
  return callback_thread().push([=] {
    in_callback = true;
    function(argument);
  });
}

void enter() { require(!in_callback, "a callback called CUDA"); }

CUcontext context_or_null() {
  enter();
  return context_stack.empty() ? nullptr : context_stack.back();
}

CUcontext current_context() {
  require(context_or_null() != nullptr, "no context is current");
  return context_stack.back();
}

CUcontext enter_unsafe_call() {
  require(!any_strict_capture() || capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED, "an unsafe call during a capture");
  return current_context();
}

CUcontext wait_for_device() {
  drain(enter_unsafe_call());
  return current_context();
}

CUstream own_stream(CUstream handle) {
  CUstream stream = resolve_stream(handle, current_context());
  require(stream->context == current_context(), "the stream belongs to another context");
  return stream;
}

CUresult enqueue(CUstream handle, Operation operation) { return submit(own_stream(handle), std::move(operation)); }

template <class Word>
std::atomic_ref<Word> word_at(CUdeviceptr address, int device) {
  require(address % sizeof(Word) == 0, "a memory operation is misaligned");
  return std::atomic_ref(*reinterpret_cast<Word*>(memory().reach(device, address, sizeof(Word))));
}

bool has_fault(std::string_view fault) {
  const char* set =
      std::getenv("HOSTMOE_SIMULATE_FAULT");  // NOLINT(concurrency-mt-unsafe): no call runs while it is set
  return set != nullptr && set == fault;
}

void run(const CUstreamBatchMemOpParams& operation, int device, bool is_deaf) {
  static std::atomic<int> writes{0};
  if (is_deaf) {
    operation.operation == CU_STREAM_MEM_OP_WAIT_VALUE_64 ? writes.wait(writes.load())
                                                          : (++writes, writes.notify_all());
  }
  const CUdeviceptr address = operation.writeValue.address;
  const cuuint64_t value = operation.writeValue.value64;
  if (operation.operation == CU_STREAM_MEM_OP_WRITE_VALUE_32)
    return word_at<std::uint32_t>(address, device).store(value);
  if (operation.operation == CU_STREAM_MEM_OP_WRITE_VALUE_64)
    return word_at<std::uint64_t>(address, device).store(value);
  require(operation.operation == CU_STREAM_MEM_OP_WAIT_VALUE_64 &&
              operation.waitValue.flags == CU_STREAM_WAIT_VALUE_GEQ && address % 8 == 0,
          "this memory operation is not simulated");
  // In halves, because ThreadSanitizer pairs atomics by their address.
  const auto read = [&] {
    return word_at<std::uint32_t>(address, device) | std::uint64_t{word_at<std::uint32_t>(address + 4, device)} << 32;
  };
  while (static_cast<std::int64_t>(read() - value) < 0) std::this_thread::yield();
}

CUresult get_capture_info(CUstream handle, CUstreamCaptureStatus* status, cuuint64_t* id, CUgraph* graph,
                          const CUgraphNode** /*dependencies*/, std::size_t* /*count*/) {
  CUstream stream = resolve_stream(handle, context_or_null());
  if (stream == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  if (conflicts_with_capture(stream)) return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
  const Capture* capture = stream->captured.capture.get();
  *status = capture != nullptr ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  if (capture != nullptr && id != nullptr) *id = capture->id;
  if (capture != nullptr && graph != nullptr) *graph = capture->graph;
  return CUDA_SUCCESS;
}

template <class T>
CUresult give(T* out, std::type_identity_t<T> value) {
  enter();
  *out = std::move(value);
  return CUDA_SUCCESS;
}

template <class T>
CUresult destroy(T* object) {
  enter();
  delete object;
  return CUDA_SUCCESS;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): cuda.h has its own style
extern "C" {

std::size_t hostmoeSimulatedPinnedBytes() { return memory().pinned_bytes(); }

std::size_t hostmoeSimulatedLimitCopies(std::size_t bytes) { return largest_copy.exchange(bytes); }
extern const Controls hostmoeSimulatorControls = {
    .allocations = [] { return memory().count(); },
    .pinned_bytes = hostmoeSimulatedPinnedBytes,
    .newest_pinned = [] { return memory().newest_pinned(); },
    .limit_pinned = [](std::size_t bytes) { return memory().limit_pinned(bytes); },
    .limit_copies = hostmoeSimulatedLimitCopies,
    .slow_uploads = [](std::chrono::nanoseconds time) { upload_byte_time = time; },
    .allow_snapshots = [](std::size_t bytes) { snapshot_bytes = bytes; },
    .host_functions_run = [] { return host_functions_run.load(); },
    .threads_waiting_for_a_device = threads_draining};

CUresult cuInit(unsigned /*flags*/) { return enter(), CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult /*error*/, const char** text) { return give(text, "simulated error"); }
CUresult cuDeviceGetCount(int* count) { return give(count, kDevices); }
CUresult cuDeviceGet(CUdevice* device, int index) {
  return index >= 0 && index < kDevices ? give(device, index) : CUDA_ERROR_INVALID_DEVICE;
}
CUresult cuDeviceGetName(char* name, int size, CUdevice /*device*/) {
  return std::snprintf(name, size, "simulated GPU"), CUDA_SUCCESS;
}
CUresult cuMemGetInfo(std::size_t* free, std::size_t* total) {
  *total = std::size_t{24} << 30;
  return give(free, std::size_t{20} << 30);
}
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return give(context, primary_context(device));
}
CUresult cuDevicePrimaryCtxRelease(CUdevice /*device*/) { return enter(), CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxReset(CUdevice device) {
  drain(primary_context(device));
  memory().lose_pinned(device);
  return give(&primary_context(device)->resets, primary_context(device)->resets + 1);
}
CUresult cuCtxGetId(CUcontext context, unsigned long long* id) {
  return give(id, context->resets * kDevices + context->device);
}
CUresult cuCtxSetCurrent(CUcontext context) {
  if (context_or_null() != nullptr) context_stack.pop_back();
  if (context != nullptr) context_stack.push_back(context);
  return CUDA_SUCCESS;
}
CUresult cuCtxGetCurrent(CUcontext* context) { return give(context, context_or_null()); }
CUresult cuCtxGetDevice(CUdevice* device) {
  return context_or_null() != nullptr ? give(device, current_context()->device) : CUDA_ERROR_INVALID_CONTEXT;
}
CUresult cuCtxPushCurrent(CUcontext context) { return enter(), context_stack.push_back(context), CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext* context) {
  return *context = current_context(), context_stack.pop_back(), CUDA_SUCCESS;
}
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return give(mode, std::exchange(capture_mode, *mode));
}

CUresult cuDeviceCanAccessPeer(int* can, CUdevice device, CUdevice peer) { return give(can, device != peer ? 1 : 0); }
CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned /*flags*/) {
  const bool changed = memory().set_peer_access(current_context()->device, peer->device, true);
  return changed ? CUDA_SUCCESS : CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED;
}
CUresult cuCtxDisablePeerAccess(CUcontext peer) {
  const bool changed = memory().set_peer_access(current_context()->device, peer->device, false);
  return changed ? CUDA_SUCCESS : CUDA_ERROR_PEER_ACCESS_NOT_ENABLED;
}

CUresult cuMemAlloc(CUdeviceptr* address, std::size_t bytes) {
  return give(address, memory().allocate(bytes, Memory::Kind::device, wait_for_device()->device));
}
CUresult cuMemFree(CUdeviceptr address) { return wait_for_device(), memory().free(address), CUDA_SUCCESS; }
CUresult cuMemFreeHost(void* pinned) { return cuMemFree(reinterpret_cast<CUdeviceptr>(pinned)); }

CUresult cuMemHostAlloc(void** pinned, std::size_t bytes, unsigned flags) {
  require((flags & CU_MEMHOSTALLOC_DEVICEMAP) != 0, "only mapped pinned memory is simulated");
  const Memory::Address address = memory().allocate(bytes, Memory::Kind::pinned, wait_for_device()->device);
  return address != 0 ? give(pinned, std::bit_cast<void*>(address)) : CUDA_ERROR_OUT_OF_MEMORY;
}

// A graph's allocation ends with the graph here, though a real one can outlive it.
CUresult cuMemAllocAsync(CUdeviceptr* out, std::size_t bytes, CUstream handle) {
  CUstream stream = own_stream(handle);
  const Capture* capture = stream->captured.capture.get();
  const int device = stream->context->device;
  const CUdeviceptr address = *out = memory().allocate(bytes, Memory::Kind::pooled, device, capture == nullptr);
  if (capture == nullptr) return CUDA_SUCCESS;
  const CUresult result = submit(stream, [=] { memory().set_mapped(address, true); });
  Recording& recording = *capture->graph->recording;
  CUDA_MEM_ALLOC_NODE_PARAMS& allocation = recording.nodes.back().allocation;
  allocation.poolProps.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  allocation.poolProps.location.id = device;
  allocation.bytesize = bytes;
  allocation.dptr = address;
  recording.possessions.emplace_back(nullptr, [=](void*) { memory().free(address); });
  return result;
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream handle) {
  if (own_stream(handle)->captured.capture) return enqueue(handle, [=] { memory().set_mapped(address, false); });
  return enqueue(handle, [=] { memory().free(address); });
}

CUresult cuPointerGetAttribute(void* out, CUpointer_attribute attribute, CUdeviceptr address) {
  require(attribute == CU_POINTER_ATTRIBUTE_DEVICE_POINTER, "this attribute is not simulated");
  const bool reachable = memory().find_for(current_context()->device, address, 1) != nullptr;
  return reachable ? give(static_cast<CUdeviceptr*>(out), address) : CUDA_ERROR_INVALID_VALUE;
}

// NOLINTNEXTLINE(readability-non-const-parameter): cuda.h declares it so
CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** out, CUdeviceptr address) {
  const std::optional<Memory::Block> block = memory().find(address, 1);
  for (unsigned i = 0; i < count; ++i) {
    if (attributes[i] == CU_POINTER_ATTRIBUTE_CONTEXT) {
      const bool has_context = block && block->kind != Memory::Kind::pooled;
      give(static_cast<CUcontext*>(out[i]), has_context ? primary_context(block->device) : nullptr);
    } else if (attributes[i] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) {
      give(static_cast<int*>(out[i]), block ? block->device : CU_DEVICE_INVALID);
    } else {
      require(attributes[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE, "this attribute is not simulated");
      const unsigned type = block && block->kind == Memory::Kind::pinned ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
      give(static_cast<unsigned*>(out[i]), block ? type : 0);
    }
  }
  return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  return give(stream, new CUstream_st(current_context(), (flags & CU_STREAM_NON_BLOCKING) == 0));
}
CUresult cuStreamDestroy(CUstream stream) { return destroy(stream); }

CUresult cuStreamGetCtx(CUstream handle, CUcontext* context) {
  CUstream stream = resolve_stream(handle, context_or_null());
  return stream != nullptr ? give(context, stream->context) : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuStreamGetId(CUstream handle, unsigned long long* id) {
  CUstream stream = resolve_stream(handle, current_context());
  return !stream->captured.capture ? give(id, stream->id) : CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus* status) {
  return get_capture_info(handle, status, nullptr, nullptr, nullptr, nullptr);
}

CUresult cuEventCreate(CUevent* event, unsigned /*flags*/) { return give(event, new CUevent_st{current_context()}); }
CUresult cuEventDestroy(CUevent event) { return destroy(event); }
CUresult cuEventRecord(CUevent event, CUstream handle) { return record_event(event, own_stream(handle)); }
CUresult cuStreamWaitEvent(CUstream handle, CUevent event, unsigned /*flags*/) {
  return await_event(own_stream(handle), event);
}

CUresult cuEventQuery(CUevent event) {
  enter_unsafe_call();
  require(!event->captured.capture, "asked about an event that was recorded in a capture");
  return event->mark.passed() ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventSynchronize(CUevent event) { return cuEventQuery(event), event->mark.wait(), CUDA_SUCCESS; }

CUresult cuStreamSynchronize(CUstream handle) {
  CUstream stream = resolve_stream(handle, enter_unsafe_call());
  require(!stream->captured.capture, "synchronized a stream under capture");
  CUevent_st end{stream->context};
  const CUresult result = record_event(&end, stream);
  end.mark.wait();
  return result;
}

CUresult cuCtxSynchronize() { return wait_for_device(), CUDA_SUCCESS; }

// Pageable memory is allowed here, as in the real call. The caller must then synchronize before it reuses it.
CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, std::size_t bytes, CUstream stream) {
  if (bytes > largest_copy) return CUDA_ERROR_UNKNOWN;
  return enqueue(stream, [=] {
    const auto locate = [&](CUdeviceptr address) {
      const std::optional<Memory::Block> known = memory().find(address, bytes);
      return known ? known->memory : std::bit_cast<std::byte*>(address);
    };
    const auto is_on_host = [&](CUdeviceptr address) { return locate(address) == std::bit_cast<std::byte*>(address); };
    if (is_on_host(from) && !is_on_host(to)) std::this_thread::sleep_for(bytes * upload_byte_time.load());
    if (bytes == snapshot_bytes && !is_on_host(from)) return take_snapshot(locate(to), locate(from), bytes);
    std::memcpy(locate(to), locate(from), bytes);
  });
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* argument) {
  return enqueue(stream, [=] {
    ++host_functions_run;
    call_back(function, argument).wait();
  });
}

CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr address, cuuint32_t value, unsigned /*flags*/) {
  return enqueue(stream, [=, device = current_context()->device] {
    while (word_at<std::uint32_t>(address, device) < value) std::this_thread::yield();
  });
}

CUresult cuStreamBatchMemOp(CUstream stream, unsigned count, CUstreamBatchMemOpParams* operations, unsigned flags) {
  if (has_fault("refused")) return CUDA_ERROR_NOT_SUPPORTED;
  if (has_fault("uncapturable") && own_stream(stream)->captured.capture) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  require(count < 256 && flags == 0, "a batch has too many operations, or flags");
  return enqueue(stream, [frozen = std::vector(operations, operations + count), device = current_context()->device,
                          is_deaf = has_fault("deaf")] {
    for (const CUstreamBatchMemOpParams& operation : frozen) run(operation, device, is_deaf);
  });
}

CUresult cuModuleLoadData(CUmodule* loaded, const void* image) {
  return give(loaded, new CUmod_st{wait_for_device(), std::make_shared<Kernel>(static_cast<const char*>(image))});
}

CUresult cuModuleUnload(CUmodule loaded) { return wait_for_device(), destroy(loaded); }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule loaded, const char* name) {
  wait_for_device();  // Lazy loading does its work here.
  return name == loaded->kernel->name() ? give(function, reinterpret_cast<CUfunction>(loaded)) : CUDA_ERROR_NOT_FOUND;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned /*shared*/, CUstream stream, void** arguments,
                        void** /*extra*/) {
  const CUmod_st& loaded = *reinterpret_cast<CUmodule>(function);
  require(loaded.context == current_context(), "the kernel belongs to another context");
  require(grid_z == 1 && block_y == 1 && block_z == 1, "these dimensions are not simulated");
  if (grid_x == 0 || grid_y == 0 || grid_y > 65535 || block_x == 0 || block_x > 1024) return CUDA_ERROR_INVALID_VALUE;
  Kernel::Launch launch{{grid_x, grid_y}, block_x, std::vector<std::uint64_t>(loaded.kernel->argument_words())};
  std::memcpy(launch.argument.data(), arguments[0], launch.argument.size() * sizeof(std::uint64_t));
  return enqueue(stream, [launch, weak = std::weak_ptr(loaded.kernel), device = loaded.context->device] {
    const std::shared_ptr<Kernel> kernel = weak.lock();
    require(kernel != nullptr, "the kernel's module has been unloaded");
    kernel->run(launch, device);
  });
}

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
  return begin_capture(own_stream(handle), mode);
}
CUresult cuStreamEndCapture(CUstream handle, CUgraph* graph) {
  return end_capture(resolve_stream(handle, context_or_null()), graph);
}
CUresult cuGraphDestroy(CUgraph graph) { return destroy(graph); }
CUresult cuGraphExecDestroy(CUgraphExec instance) { return destroy(instance); }

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode* out, std::size_t* count) {
  auto& nodes = graph->recording->nodes;
  const std::size_t given = out != nullptr ? std::min(*count, nodes.size()) : nodes.size();
  for (std::size_t i = 0; out != nullptr && i < given; ++i) out[i] = &nodes[i];
  return give(count, given);
}

// Only allocations are told apart.
CUresult cuGraphNodeGetType(CUgraphNode node, CUgraphNodeType* type) {
  return give(type, node->allocation.dptr != 0 ? CU_GRAPH_NODE_TYPE_MEM_ALLOC : CU_GRAPH_NODE_TYPE_KERNEL);
}

CUresult cuGraphMemAllocNodeGetParams(CUgraphNode node, CUDA_MEM_ALLOC_NODE_PARAMS* out) {
  return node->allocation.dptr != 0 ? give(out, node->allocation) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* instance, CUgraph graph, unsigned long long /*flags*/) {
  return give(instance, new CUgraphExec_st{graph->recording});
}

// The instance takes all parameters and user objects from the new graph. Nodes are only counted, not compared.
CUresult cuGraphExecUpdate(CUgraphExec instance, CUgraph graph, CUgraphExecUpdateResultInfo* /*outcome*/) {
  if (instance->recording->nodes.size() != graph->recording->nodes.size()) return CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE;
  return give(&instance->recording, graph->recording);
}

// Launches of one instance run in order, whatever their streams.
CUresult cuGraphLaunch(CUgraphExec instance, CUstream handle) {
  CUstream stream = own_stream(handle);
  require(!stream->captured.capture, "launched a graph into a capture");
  stream->sequence.follow(instance->last_launch);
  const CUresult result = submit(stream, [recording = instance->recording] { recording->run(); });
  instance->last_launch = stream->sequence.end();
  return result;
}

CUresult cuUserObjectCreate(CUuserObject* object, void* argument, CUhostFn release, unsigned references,
                            unsigned flags) {
  require(references == 1 && flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC, "a user object needs NO_DESTRUCTOR_SYNC");
  return give(object, new CUuserObject_st{{argument, [release](void* held) { call_back(release, held); }}});
}

CUresult cuUserObjectRelease(CUuserObject object, unsigned /*count*/) { return destroy(object); }

CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned count, unsigned flags) {
  require(count == 1 && flags == CU_GRAPH_USER_OBJECT_MOVE, "only moving a reference is simulated");
  graph->recording->possessions.push_back(object->reference);
  return destroy(object);
}

// A name at any version but the one whose signature is simulated is unknown.
CUresult cuGetProcAddress(const char* name, void** entry, int version, cuuint64_t /*flags*/,
                          CUdriverProcAddressQueryResult* /*status*/) {
#define ENTRY(function, at) \
  { {#function, at}, reinterpret_cast<void*>(function) }
  static const std::map<std::pair<std::string_view, int>, void*> kEntries = {
      ENTRY(cuGetErrorString, 6000),
      ENTRY(cuInit, 2000),
      ENTRY(cuDeviceGet, 2000),
      ENTRY(cuDevicePrimaryCtxRetain, 7000),
      ENTRY(cuDevicePrimaryCtxRelease, 11000),
      ENTRY(cuDevicePrimaryCtxReset, 11000),
      ENTRY(cuCtxGetId, 12000),
      ENTRY(cuCtxPushCurrent, 4000),
      ENTRY(cuCtxPopCurrent, 4000),
      ENTRY(cuThreadExchangeStreamCaptureMode, 10010),
      ENTRY(cuModuleLoadData, 2000),
      ENTRY(cuModuleGetFunction, 2000),
      ENTRY(cuModuleUnload, 2000),
      ENTRY(cuMemHostAlloc, 2020),
      ENTRY(cuMemFreeHost, 2000),
      ENTRY(cuPointerGetAttribute, 4000),
      ENTRY(cuEventCreate, 2000),
      ENTRY(cuEventDestroy, 4000),
      ENTRY(cuEventRecord, 2000),
      ENTRY(cuEventQuery, 2000),
      ENTRY(cuEventSynchronize, 2000),
      ENTRY(cuStreamCreate, 2000),
      ENTRY(cuStreamDestroy, 4000),
      ENTRY(cuStreamSynchronize, 2000),
      ENTRY(cuStreamGetCtx, 9020),
      ENTRY(cuStreamGetId, 12000),
      ENTRY(cuUserObjectCreate, 11030),
      ENTRY(cuUserObjectRelease, 11030),
      ENTRY(cuGraphRetainUserObject, 11030),
      ENTRY(cuLaunchKernel, 4000),
      ENTRY(cuLaunchHostFunc, 10000),
      ENTRY(cuStreamBatchMemOp, 11070),
      ENTRY(cuDeviceGetCount, 2000),
      ENTRY(cuDeviceGetName, 2000),
      ENTRY(cuCtxSetCurrent, 4000),
      ENTRY(cuMemGetInfo, 3020),
      ENTRY(cuMemAlloc, 3020),
      ENTRY(cuMemFree, 3020),
      ENTRY(cuMemcpyAsync, 4000),
      ENTRY(cuStreamWaitValue32, 11070),
      ENTRY(cuStreamBeginCapture, 10010),
      ENTRY(cuStreamEndCapture, 10000),
      ENTRY(cuGraphDestroy, 10000),
      ENTRY(cuGraphInstantiateWithFlags, 11040),
      ENTRY(cuGraphExecDestroy, 10000),
      ENTRY(cuGraphExecUpdate, 12000),
      ENTRY(cuGraphLaunch, 10000),
      ENTRY(cuCtxGetCurrent, 4000),
      ENTRY(cuCtxGetDevice, 2000),
      ENTRY(cuPointerGetAttributes, 7000),
      ENTRY(cuStreamWaitEvent, 3020),
      ENTRY(cuGraphGetNodes, 10000),
      ENTRY(cuGraphNodeGetType, 10000),
      ENTRY(cuGraphMemAllocNodeGetParams, 11040),
      ENTRY(cuMemAllocAsync, 11020),
      ENTRY(cuMemFreeAsync, 11020),
      ENTRY(cuDeviceCanAccessPeer, 4000),
      ENTRY(cuCtxEnablePeerAccess, 4000),
      ENTRY(cuCtxDisablePeerAccess, 4000),
      {{"cuStreamGetCaptureInfo", 11030}, reinterpret_cast<void*>(get_capture_info)}};
#undef ENTRY
  const auto found = kEntries.find({name, version});
  return give(entry, found != kEntries.end() ? found->second : nullptr);
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
