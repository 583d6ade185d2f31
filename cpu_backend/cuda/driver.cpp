#include "cpu_backend/cuda/driver.hpp"

#include <algorithm>
#include <array>

#include "cpu_backend/cuda/library.hpp"
#include "hostmoe/error.hpp"

namespace hostmoe::cuda {
namespace {

constexpr const char* kCopyPtx =
#include "copy.ptx.inc"
    ;

class LoadedDriver final : public Driver {
 public:
  Handle retain_primary_context(int device) override {
    CUdevice handle = 0;
    CUcontext context = nullptr;
    check(device_get_(&handle, device), "cuDeviceGet");
    check(primary_retain_(&context, handle), "cuDevicePrimaryCtxRetain");
    return context;
  }

  void release_primary_context(int device) noexcept override {
    CUdevice handle = 0;
    if (device_get_(&handle, device) == CUDA_SUCCESS) primary_release_(handle);
  }

  Handle context_of(Handle stream) override {
    CUcontext context = nullptr;
    check(stream_context_(as_stream(stream), &context), "cuStreamGetCtx");
    return context;
  }

  Destination destination_of(Handle context, Handle stream) override {
    CUstreamCaptureStatus status{};
    cuuint64_t capture = 0;
    CUgraph graph = nullptr;
    check(capture_info_(as_stream(stream), &status, &capture, &graph, nullptr, nullptr), "cuStreamGetCaptureInfo");
    if (status == CU_STREAM_CAPTURE_STATUS_INVALIDATED)
      throw Error(ErrorKind::invalid_argument, "the stream's capture has been invalidated");
    if (status == CU_STREAM_CAPTURE_STATUS_ACTIVE)
      return {context, reinterpret_cast<std::uintptr_t>(stream), capture, graph};
    unsigned long long id = 0;
    check(stream_id_(as_stream(stream), &id), "cuStreamGetId");
    return {context, id};
  }

  int enter(Handle context) override {
    check(context_push_(static_cast<CUcontext>(context)), "cuCtxPushCurrent");
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    exchange_capture_mode_(&mode);
    return mode;
  }

  void leave(int previous_capture_mode) noexcept override {
    auto mode = static_cast<CUstreamCaptureMode>(previous_capture_mode);
    exchange_capture_mode_(&mode);
    CUcontext popped = nullptr;
    context_pop_(&popped);
  }

  // Asking for the function loads it now. Left to its first launch, loading could wait for the device to drain.
  Kernel load_copy_kernel() override {
    CUmodule loaded = nullptr;
    CUfunction function = nullptr;
    check(module_load_(&loaded, kCopyPtx), "cuModuleLoadData");
    const CUresult result = module_function_(&function, loaded, "hostmoe_copy");
    if (result != CUDA_SUCCESS) module_unload_(loaded);
    check(result, "cuModuleGetFunction");
    return {loaded, function};
  }

  void unload(Kernel kernel) noexcept override { module_unload_(static_cast<CUmodule>(kernel.module)); }

  std::byte* allocate_pinned(std::size_t bytes) override {
    void* memory = nullptr;
    check(host_allocate_(&memory, bytes, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP), "cuMemHostAlloc");
    return static_cast<std::byte*>(memory);
  }

  void free_pinned(std::byte* memory) noexcept override { host_free_(memory); }

  DeviceAddress device_address(const void* memory) override {
    CUdeviceptr address = 0;
    const CUresult result =
        pointer_attribute_(&address, CU_POINTER_ATTRIBUTE_DEVICE_POINTER, reinterpret_cast<CUdeviceptr>(memory));
    if (result == CUDA_ERROR_INVALID_VALUE) return 0;
    check(result, "cuPointerGetAttribute");
    return address;
  }

  Handle create_event() override {
    CUevent event = nullptr;
    check(event_create_(&event, CU_EVENT_DISABLE_TIMING), "cuEventCreate");
    return event;
  }

  void destroy_event(Handle event) noexcept override { event_destroy_(static_cast<CUevent>(event)); }

  void record(Handle event, Handle stream) override {
    check(event_record_(static_cast<CUevent>(event), as_stream(stream)), "cuEventRecord");
  }

  bool has_passed(Handle event) noexcept override { return event_query_(static_cast<CUevent>(event)) == CUDA_SUCCESS; }

  void tie_to_graph(Handle graph, HostFunction release, void* argument) override {
    CUuserObject object = nullptr;
    check(object_create_(&object, argument, release, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC), "cuUserObjectCreate");
    const CUresult result = graph_retain_(static_cast<CUgraph>(graph), object, 1, CU_GRAPH_USER_OBJECT_MOVE);
    if (result != CUDA_SUCCESS) object_release_(object, 1);
    check(result, "cuGraphRetainUserObject");
  }

  void enqueue_copies(Handle stream, Kernel kernel, std::span<const Copy> copies) override {
    constexpr unsigned kThreads = 256;
    constexpr std::uint64_t kBytesPerBlock = std::uint64_t{16} * kThreads;
    // So many blocks keep 256 KB in flight, which covers the bus's latency and leaves the GPU mostly free.
    constexpr std::uint64_t kMostBlocks = 64;
    std::array<Copy, 4> argument{};
    std::uint64_t longest = 1;
    for (std::size_t i = 0; i < copies.size(); ++i) {
      argument.at(i) = copies[i];
      longest = std::max(longest, copies[i].bytes);
    }
    const auto blocks = static_cast<unsigned>(std::min((longest + kBytesPerBlock - 1) / kBytesPerBlock, kMostBlocks));
    void* arguments[] = {argument.data()};
    check(launch_kernel_(static_cast<CUfunction>(kernel.function), blocks, static_cast<unsigned>(copies.size()), 1,
                         kThreads, 1, 1, 0, as_stream(stream), arguments, nullptr),
          "cuLaunchKernel");
  }

  void enqueue_call(Handle stream, HostFunction function, void* argument) override {
    check(launch_host_function_(as_stream(stream), function, argument), "cuLaunchHostFunc");
  }

  void enqueue_operations(Handle stream, std::span<const MemoryOperation> operations) override {
    check(launch_operations(as_stream(stream), operations), "cuStreamBatchMemOp");
  }

  bool try_operations(std::span<const MemoryOperation> operations) override {
    CUstream stream = nullptr;
    check(stream_create_(&stream, CU_STREAM_NON_BLOCKING), "cuStreamCreate");
    const bool ran =
        launch_operations(stream, operations) == CUDA_SUCCESS && stream_synchronize_(stream) == CUDA_SUCCESS;
    stream_destroy_(stream);
    return ran;
  }

 private:
  static CUstream as_stream(Handle stream) { return static_cast<CUstream>(stream); }

  static CUstreamBatchMemOpParams translate(const MemoryOperation& operation) {
    CUstreamBatchMemOpParams out{};
    if (operation.kind == MemoryOperation::Kind::wait_64_at_least) {
      out.waitValue.operation = CU_STREAM_MEM_OP_WAIT_VALUE_64;
      out.waitValue.address = operation.address;
      out.waitValue.value64 = operation.value;
      out.waitValue.flags = CU_STREAM_WAIT_VALUE_GEQ;
    } else {
      const bool wide = operation.kind == MemoryOperation::Kind::write_64;
      out.writeValue.operation = wide ? CU_STREAM_MEM_OP_WRITE_VALUE_64 : CU_STREAM_MEM_OP_WRITE_VALUE_32;
      out.writeValue.address = operation.address;
      out.writeValue.value64 = operation.value;
      out.writeValue.flags = CU_STREAM_WRITE_VALUE_DEFAULT;  // fences the stream's earlier writes
    }
    return out;
  }

  CUresult launch_operations(CUstream stream, std::span<const MemoryOperation> operations) const {
    std::array<CUstreamBatchMemOpParams, 4> batch{};
    for (std::size_t i = 0; i < operations.size(); ++i) batch.at(i) = translate(operations[i]);
    return batch_operations_(stream, static_cast<unsigned>(operations.size()), batch.data(), 0);
  }

  void check(CUresult result, const char* call) const { library_.check(result, call); }

  Library library_;

  HOSTMOE_CUDA_FUNCTION(device_get_, cuDeviceGet, 2000);
  HOSTMOE_CUDA_FUNCTION(primary_retain_, cuDevicePrimaryCtxRetain, 7000);
  HOSTMOE_CUDA_FUNCTION(primary_release_, cuDevicePrimaryCtxRelease, 11000);
  HOSTMOE_CUDA_FUNCTION(context_push_, cuCtxPushCurrent, 4000);
  HOSTMOE_CUDA_FUNCTION(context_pop_, cuCtxPopCurrent, 4000);
  HOSTMOE_CUDA_FUNCTION(exchange_capture_mode_, cuThreadExchangeStreamCaptureMode, 10010);
  HOSTMOE_CUDA_FUNCTION(module_load_, cuModuleLoadData, 2000);
  HOSTMOE_CUDA_FUNCTION(module_function_, cuModuleGetFunction, 2000);
  HOSTMOE_CUDA_FUNCTION(module_unload_, cuModuleUnload, 2000);
  HOSTMOE_CUDA_FUNCTION(host_allocate_, cuMemHostAlloc, 2020);
  HOSTMOE_CUDA_FUNCTION(host_free_, cuMemFreeHost, 2000);
  HOSTMOE_CUDA_FUNCTION(pointer_attribute_, cuPointerGetAttribute, 4000);
  HOSTMOE_CUDA_FUNCTION(event_create_, cuEventCreate, 2000);
  HOSTMOE_CUDA_FUNCTION(event_destroy_, cuEventDestroy, 4000);
  HOSTMOE_CUDA_FUNCTION(event_record_, cuEventRecord, 2000);
  HOSTMOE_CUDA_FUNCTION(event_query_, cuEventQuery, 2000);
  HOSTMOE_CUDA_FUNCTION(stream_create_, cuStreamCreate, 2000);
  HOSTMOE_CUDA_FUNCTION(stream_destroy_, cuStreamDestroy, 4000);
  HOSTMOE_CUDA_FUNCTION(stream_synchronize_, cuStreamSynchronize, 2000);
  HOSTMOE_CUDA_FUNCTION(stream_context_, cuStreamGetCtx, 9020);
  HOSTMOE_CUDA_FUNCTION(stream_id_, cuStreamGetId, 12000);
  HOSTMOE_CUDA_FUNCTION(capture_info_, cuStreamGetCaptureInfo, 11030);
  HOSTMOE_CUDA_FUNCTION(object_create_, cuUserObjectCreate, 11030);
  HOSTMOE_CUDA_FUNCTION(object_release_, cuUserObjectRelease, 11030);
  HOSTMOE_CUDA_FUNCTION(graph_retain_, cuGraphRetainUserObject, 11030);
  HOSTMOE_CUDA_FUNCTION(launch_kernel_, cuLaunchKernel, 4000);
  HOSTMOE_CUDA_FUNCTION(launch_host_function_, cuLaunchHostFunc, 10000);
  HOSTMOE_CUDA_FUNCTION(batch_operations_, cuStreamBatchMemOp, 11070);
};

}  // namespace

std::unique_ptr<Driver> Driver::open() { return std::make_unique<LoadedDriver>(); }

}  // namespace hostmoe::cuda
