// The driver API over simulator.hpp, built as libcuda.so.1 so that it is loaded as the real one would be.
// With HOSTMOE_SIMULATE_OLD_DRIVER set, it refuses stream memory operations.
#include <array>
#include <atomic>
#include <bit>
#include <cstring>
#include <string_view>
#include <utility>

#include "tests/cpu_backend/cuda/simulator.hpp"

using namespace hostmoe::simulator;

struct CUctx_st {};
struct CUmod_st {
  CUcontext context;
};
struct CUevent_st {
  std::shared_ptr<std::atomic<bool>> passed = std::make_shared<std::atomic<bool>>(true);
};
struct CUgraph_st {
  std::shared_ptr<Recording> recording = std::make_shared<Recording>();
};
struct CUgraphExec_st {
  std::shared_ptr<Recording> recording;
};
struct CUuserObject_st {
  std::shared_ptr<void> reference;
};
struct CUstream_st {
  CUcontext context = nullptr;
  unsigned long long id = 0;
  CUgraph capture = nullptr;
  cuuint64_t capture_id = 0;
  Sequence sequence;
};

namespace {

std::array<CUctx_st, 2> devices;
std::atomic<unsigned long long> next_id{1};
std::atomic<int> active_captures{0};
thread_local std::vector<CUcontext> context_stack;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
thread_local bool in_callback = false;

// Like the real driver's, these last until the process ends.
Memory& memory() {
  static auto* const kMemory = new Memory;
  return *kMemory;
}

Sequence& callback_thread() {
  static auto* const kThread = new Sequence;
  return *kThread;
}

std::uint64_t call_back(CUhostFn function, void* argument) {
  return callback_thread().push([=] {
    in_callback = true;
    function(argument);
  });
}

void enter() { require(!in_callback, "a callback called CUDA"); }

CUcontext current_context() {
  enter();
  require(!context_stack.empty() && context_stack.back() != nullptr, "no context is current");
  return context_stack.back();
}

CUcontext enter_unsafe_call() {
  require(active_captures == 0 || capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED, "an unsafe call during a capture");
  return current_context();
}

CUresult enqueue(CUstream stream, Operation operation) {
  require(current_context() == stream->context, "the stream belongs to another context");
  if (stream->capture != nullptr) {
    stream->capture->recording->operations.push_back(std::move(operation));
  } else {
    stream->sequence.push(std::move(operation));
  }
  return CUDA_SUCCESS;
}

template <class Word>
std::atomic_ref<Word> word_at(CUdeviceptr address, CUcontext context) {
  require(address % sizeof(Word) == 0, "a memory operation is misaligned");
  return std::atomic_ref(*reinterpret_cast<Word*>(memory().reach(address, sizeof(Word), context)));
}

void run(const CUstreamBatchMemOpParams& operation, CUcontext context) {
  const CUdeviceptr address = operation.writeValue.address;
  const cuuint64_t value = operation.writeValue.value64;
  if (operation.operation == CU_STREAM_MEM_OP_WRITE_VALUE_32)
    return word_at<std::uint32_t>(address, context).store(value);
  if (operation.operation == CU_STREAM_MEM_OP_WRITE_VALUE_64)
    return word_at<std::uint64_t>(address, context).store(value);
  require(operation.operation == CU_STREAM_MEM_OP_WAIT_VALUE_64 &&
              operation.waitValue.flags == CU_STREAM_WAIT_VALUE_GEQ && address % 8 == 0,
          "this memory operation is not simulated");
  // In halves, because ThreadSanitizer pairs atomics by their address.
  const auto read = [&] {
    return word_at<std::uint32_t>(address, context) | std::uint64_t{word_at<std::uint32_t>(address + 4, context)} << 32;
  };
  while (static_cast<std::int64_t>(read() - value) < 0) std::this_thread::yield();
}

CUresult get_capture_info(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id, CUgraph* graph,
                          const CUgraphNode** /*dependencies*/, std::size_t* /*count*/) {
  enter();
  *status = stream->capture != nullptr ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  *id = stream->capture_id;
  *graph = stream->capture;
  return CUDA_SUCCESS;
}

template <class T>
CUresult give(T* out, std::type_identity_t<T> value) {
  enter();
  *out = value;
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

std::size_t hostmoeSimulatedAllocations() { return memory().count(); }

CUresult cuInit(unsigned /*flags*/) { return enter(), CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult /*error*/, const char** text) { return give(text, "simulated error"); }
CUresult cuDeviceGetCount(int* count) { return give(count, devices.size()); }
CUresult cuDeviceGet(CUdevice* device, int index) {
  return index == 0 || index == 1 ? give(device, index) : CUDA_ERROR_INVALID_DEVICE;
}
CUresult cuDeviceGetName(char* name, int size, CUdevice /*device*/) {
  return std::snprintf(name, size, "simulated GPU"), CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) { return give(context, &devices.at(device)); }
CUresult cuDevicePrimaryCtxRelease(CUdevice /*device*/) { return enter(), CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) { return enter(), context_stack = {context}, CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext context) { return enter(), context_stack.push_back(context), CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext* context) {
  return *context = current_context(), context_stack.pop_back(), CUDA_SUCCESS;
}
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return give(mode, std::exchange(capture_mode, *mode));
}

CUresult cuMemAlloc(CUdeviceptr* address, std::size_t bytes) {
  return give(address, memory().allocate(bytes, enter_unsafe_call()));
}
CUresult cuMemFree(CUdeviceptr address) { return enter_unsafe_call(), memory().free(address), CUDA_SUCCESS; }
CUresult cuMemFreeHost(void* pinned) { return cuMemFree(reinterpret_cast<CUdeviceptr>(pinned)); }

CUresult cuMemHostAlloc(void** pinned, std::size_t bytes, unsigned flags) {
  enter_unsafe_call();
  require((flags & CU_MEMHOSTALLOC_DEVICEMAP) != 0, "only mapped pinned memory is simulated");
  return give(pinned, std::bit_cast<void*>(memory().allocate(bytes, nullptr)));
}

CUresult cuPointerGetAttribute(void* out, CUpointer_attribute attribute, CUdeviceptr address) {
  require(attribute == CU_POINTER_ATTRIBUTE_DEVICE_POINTER, "this attribute is not simulated");
  return memory().find(address, 1, current_context()) != nullptr ? give(static_cast<CUdeviceptr*>(out), address)
                                                                 : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuStreamCreate(CUstream* stream, unsigned /*flags*/) {
  return give(stream, new CUstream_st{current_context(), next_id++, nullptr, 0, {}});
}
CUresult cuStreamDestroy(CUstream stream) { return destroy(stream); }
CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) { return give(context, stream->context); }

CUresult cuStreamGetId(CUstream stream, unsigned long long* id) {
  return stream->capture == nullptr ? give(id, stream->id) : CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

CUresult cuStreamSynchronize(CUstream stream) {
  enter_unsafe_call();
  require(stream->capture == nullptr, "synchronized a stream under capture");
  stream->sequence.wait_for(stream->sequence.push([] {}));
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned /*flags*/) { return current_context(), give(event, new CUevent_st); }
CUresult cuEventDestroy(CUevent event) { return destroy(event); }
CUresult cuEventQuery(CUevent event) {
  return enter_unsafe_call(), *event->passed ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  require(stream->capture == nullptr, "captured events are not simulated");
  event->passed = std::make_shared<std::atomic<bool>>(false);
  return enqueue(stream, [passed = event->passed] { *passed = true; });
}

// Pageable memory is allowed here, as in the real call. The caller must then synchronize before it reuses it.
CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, std::size_t bytes, CUstream stream) {
  return enqueue(stream, [=, context = stream->context] {
    const auto locate = [&](CUdeviceptr address) {
      std::byte* known = memory().find(address, bytes, context);
      return known != nullptr ? known : std::bit_cast<std::byte*>(address);
    };
    std::memcpy(locate(to), locate(from), bytes);
  });
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* argument) {
  return enqueue(stream, [=] { callback_thread().wait_for(call_back(function, argument)); });
}

CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr address, cuuint32_t value, unsigned /*flags*/) {
  return enqueue(stream, [=, context = stream->context] {
    while (word_at<std::uint32_t>(address, context) < value) std::this_thread::yield();
  });
}

CUresult cuStreamBatchMemOp(CUstream stream, unsigned count, CUstreamBatchMemOpParams* operations, unsigned flags) {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): the test sets it while no call runs
  if (std::getenv("HOSTMOE_SIMULATE_OLD_DRIVER") != nullptr) return CUDA_ERROR_NOT_SUPPORTED;
  require(count < 256 && flags == 0, "a batch has too many operations, or flags");
  return enqueue(stream, [frozen = std::vector(operations, operations + count), context = stream->context] {
    for (const CUstreamBatchMemOpParams& operation : frozen) run(operation, context);
  });
}

// The one kernel is not interpreted: what it is meant to do is written out in cuLaunchKernel.
CUresult cuModuleLoadData(CUmodule* loaded, const void* image) {
  require(std::strstr(static_cast<const char*>(image), ".entry hostmoe_copy") != nullptr, "an unknown module");
  return give(loaded, new CUmod_st{enter_unsafe_call()});
}

CUresult cuModuleUnload(CUmodule loaded) { return destroy(loaded); }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule loaded, const char* name) {
  return std::string_view(name) == "hostmoe_copy" ? give(function, reinterpret_cast<CUfunction>(loaded))
                                                  : CUDA_ERROR_NOT_FOUND;
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned arrays, unsigned /*z*/, unsigned threads,
                        unsigned /*y*/, unsigned /*z*/, unsigned /*shared*/, CUstream stream, void** arguments,
                        void** /*extra*/) {
  require(reinterpret_cast<CUmodule>(function)->context == stream->context, "the kernel belongs to another context");
  require(blocks > 0 && threads > 0 && arrays > 0 && arrays <= 4, "a bad launch configuration");
  std::array<std::array<std::uint64_t, 3>, 4> copies{};
  std::memcpy(copies.data(), arguments[0], sizeof copies);
  return enqueue(stream, [=, context = stream->context] {
    for (unsigned i = 0; i < arrays; ++i) {
      const auto [to, from, bytes] = copies[i];
      std::memcpy(memory().reach(to, bytes, context), memory().reach(from, bytes, context), bytes);
    }
  });
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode /*mode*/) {
  ++active_captures;
  stream->capture_id = next_id++;
  return give(&stream->capture, new CUgraph_st);
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  return --active_captures, give(graph, std::exchange(stream->capture, nullptr));
}
CUresult cuGraphDestroy(CUgraph graph) { return destroy(graph); }
CUresult cuGraphExecDestroy(CUgraphExec instance) { return destroy(instance); }

CUresult cuGraphInstantiateWithFlags(CUgraphExec* instance, CUgraph graph, unsigned long long /*flags*/) {
  return give(instance, new CUgraphExec_st{graph->recording});
}

CUresult cuGraphLaunch(CUgraphExec instance, CUstream stream) {
  return enqueue(stream, [recording = instance->recording] {
    for (const Operation& operation : recording->operations) operation();
  });
}

CUresult cuUserObjectCreate(CUuserObject* object, void* argument, CUhostFn release, unsigned references,
                            unsigned flags) {
  require(references == 1 && flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC, "a user object needs NO_DESTRUCTOR_SYNC");
  return give(object, new CUuserObject_st{{argument, [release](void* held) { call_back(release, held); }}});
}

CUresult cuUserObjectRelease(CUuserObject object, unsigned /*count*/) { return destroy(object); }

CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned count, unsigned flags) {
  require(count == 1 && flags == CU_GRAPH_USER_OBJECT_MOVE, "only moving a reference is simulated");
  graph->recording->user_objects.push_back(object->reference);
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
      ENTRY(cuMemAlloc, 3020),
      ENTRY(cuMemFree, 3020),
      ENTRY(cuMemcpyAsync, 4000),
      ENTRY(cuStreamWaitValue32, 11070),
      ENTRY(cuStreamBeginCapture, 10010),
      ENTRY(cuStreamEndCapture, 10000),
      ENTRY(cuGraphDestroy, 10000),
      ENTRY(cuGraphInstantiateWithFlags, 11040),
      ENTRY(cuGraphExecDestroy, 10000),
      ENTRY(cuGraphLaunch, 10000),
      {{"cuStreamGetCaptureInfo", 11030}, reinterpret_cast<void*>(get_capture_info)}};
#undef ENTRY
  const auto found = kEntries.find({name, version});
  return give(entry, found != kEntries.end() ? found->second : nullptr);
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
