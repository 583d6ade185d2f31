#include "cpu_backend/cuda/driver.hpp"

#include <algorithm>
#include <array>
#include <mutex>
#include <vector>

#include "base/errors.hpp"
#include "cpu_backend/cuda/library.hpp"

namespace hostmoe::cuda {
namespace {

constexpr const char* kCopyPtx =
#include "copy.ptx.inc"
    ;

// Declares a member of LoadedDriver. All are found when the driver is opened, so that none can be missing later.
// NOLINTBEGIN(bugprone-macro-parentheses): it declares its argument
#define HOSTMOE_CUDA_FUNCTION(member, name, version) \
  Function<PFN_##name##_v##version> member = {library_, #name, version}
// NOLINTEND(bugprone-macro-parentheses)

class LoadedDriver final : public Driver {
 public:
  ~LoadedDriver() override {
    for (const auto& [device, context] : lasting_contexts_) LoadedDriver::release_primary_context(device);
  }

  Handle retain_primary_context(int device) override {
    CUdevice handle = 0;
    CUcontext context = nullptr;
    device_get_(&handle, device);
    primary_retain_(&context, handle);
    return context;
  }

  void release_primary_context(int device) noexcept override {
    CUdevice handle = 0;
    if (device_get_.unchecked(&handle, device) == CUDA_SUCCESS) primary_release_.unchecked(handle);
  }

  // Two threads may both retain it, since no lock is held meanwhile. Each is then released.
  Handle lasting_primary_context(int device) override {
    std::unique_lock lock(lasting_mutex_);
    for (const auto& [known, context] : lasting_contexts_) {
      if (known == device) return context;
    }
    lock.unlock();
    Handle context = retain_primary_context(device);
    lock.lock();
    return lasting_contexts_.emplace_back(device, context).second;
  }

  Place current() override {
    CUcontext context = nullptr;
    CUdevice device = 0;
    context_current_(&context);
    if (context == nullptr) return {};
    context_device_(&device);
    return {context, device};
  }

  // Whatever is wrong with the memory is reported later, when its address is asked for by the array's name.
  Place residence_of(const void* memory) override {
    CUcontext context = nullptr;
    unsigned type = 0;
    int device = 0;
    std::array attributes = {CU_POINTER_ATTRIBUTE_CONTEXT, CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                             CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
    std::array<void*, 3> results = {static_cast<void*>(&context), &type, &device};
    if (pointer_attributes_.unchecked(attributes.size(), attributes.data(), results.data(),
                                      reinterpret_cast<CUdeviceptr>(memory)) != CUDA_SUCCESS) {
      return {};
    }
    return type == CU_MEMORYTYPE_DEVICE && device >= 0 ? Place{context, device} : Place{context};
  }

  Handle context_of(Handle stream) override {
    CUcontext context = nullptr;
    stream_context_(as_stream(stream), &context);
    return context;
  }

  std::optional<std::uint64_t> id_of(Handle context) noexcept override {
    unsigned long long id = 0;
    return context_id_.unchecked(static_cast<CUcontext>(context), &id) == CUDA_SUCCESS
               ? std::optional<std::uint64_t>(id)
               : std::nullopt;
  }

  Destination destination_of(Handle stream) override {
    const std::thread::id thread = stream == kPerThreadStream ? std::this_thread::get_id() : std::thread::id();
    CUstreamCaptureStatus status{};
    cuuint64_t capture = 0;
    CUgraph graph = nullptr;
    capture_info_(as_stream(stream), &status, &capture, &graph, nullptr, nullptr);
    if (status == CU_STREAM_CAPTURE_STATUS_INVALIDATED)
      throw invalid_argument("the stream's capture has been invalidated");
    if (status == CU_STREAM_CAPTURE_STATUS_ACTIVE) return {stream, thread, 0, capture, graph};
    unsigned long long id = 0;
    stream_id_(as_stream(stream), &id);
    return {stream, thread, id};
  }

  int enter(Handle context) override {
    context_push_(static_cast<CUcontext>(context));
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    exchange_capture_mode_.unchecked(&mode);
    return mode;
  }

  void leave(int previous_capture_mode) noexcept override {
    auto mode = static_cast<CUstreamCaptureMode>(previous_capture_mode);
    exchange_capture_mode_.unchecked(&mode);
    CUcontext popped = nullptr;
    context_pop_.unchecked(&popped);
  }

  // Asking for the function loads it now. Left to its first launch, loading could wait for the device to drain.
  Kernel load_copy_kernel() override {
    CUmodule loaded = nullptr;
    CUfunction function = nullptr;
    module_load_(&loaded, kCopyPtx);
    const CUresult result = module_function_.unchecked(&function, loaded, "hostmoe_copy");
    if (result != CUDA_SUCCESS) module_unload_.unchecked(loaded);
    module_function_.check(result);
    return {loaded, function};
  }

  void unload(Kernel kernel) noexcept override { module_unload_.unchecked(static_cast<CUmodule>(kernel.module)); }

  std::byte* allocate_pinned(std::size_t bytes) override {
    void* memory = nullptr;
    host_allocate_(&memory, bytes, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP);
    return static_cast<std::byte*>(memory);
  }

  void free_pinned(std::byte* memory) noexcept override { host_free_.unchecked(memory); }

  DeviceAddress device_address(const void* memory) override {
    CUdeviceptr address = 0;
    const CUresult result = pointer_attribute_.unchecked(&address, CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
                                                         reinterpret_cast<CUdeviceptr>(memory));
    if (result == CUDA_ERROR_INVALID_VALUE) return 0;
    pointer_attribute_.check(result);
    return address;
  }

  // An array is usually allocated just before its use, so the search begins with the newest node.
  bool is_allocated_by(Handle graph, const void* memory) override {
    std::size_t count = 0;
    graph_nodes_(static_cast<CUgraph>(graph), nullptr, &count);
    if (count == 0) return false;
    std::vector<CUgraphNode> nodes(count);
    graph_nodes_(static_cast<CUgraph>(graph), nodes.data(), &count);
    const std::optional<int> device = current().device;
    return std::any_of(nodes.rend() - count, nodes.rend(), [&](CUgraphNode node) {
      CUgraphNodeType type{};
      node_type_(node, &type);
      if (type != CU_GRAPH_NODE_TYPE_MEM_ALLOC) return false;
      CUDA_MEM_ALLOC_NODE_PARAMS allocation{};
      node_allocation_(node, &allocation);
      return reinterpret_cast<CUdeviceptr>(memory) - allocation.dptr < allocation.bytesize &&
             is_open_to(allocation, *device);
    });
  }

  Handle create_event() override {
    CUevent event = nullptr;
    event_create_(&event, CU_EVENT_DISABLE_TIMING);
    return event;
  }

  void destroy_event(Handle event) noexcept override { event_destroy_.unchecked(static_cast<CUevent>(event)); }

  void record(Handle event, Handle stream) override { event_record_(static_cast<CUevent>(event), as_stream(stream)); }

  bool has_passed(Handle event) noexcept override {
    return event_query_.unchecked(static_cast<CUevent>(event)) == CUDA_SUCCESS;
  }

  Handle create_sleeping_event() override {
    CUevent event = nullptr;
    event_create_(&event, CU_EVENT_DISABLE_TIMING | CU_EVENT_BLOCKING_SYNC);
    return event;
  }

  void wait(Handle event) override { event_synchronize_(static_cast<CUevent>(event)); }

  bool try_to_wait(Handle event) noexcept override {
    return event_synchronize_.unchecked(static_cast<CUevent>(event)) == CUDA_SUCCESS;
  }

  void tie_to_graph(Handle graph, HostFunction release, void* argument) override {
    CUuserObject object = nullptr;
    object_create_(&object, argument, release, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
    const CUresult result = graph_retain_.unchecked(static_cast<CUgraph>(graph), object, 1, CU_GRAPH_USER_OBJECT_MOVE);
    if (result != CUDA_SUCCESS) object_release_.unchecked(object, 1);
    graph_retain_.check(result);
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
    launch_kernel_(static_cast<CUfunction>(kernel.function), blocks, static_cast<unsigned>(copies.size()), 1, kThreads,
                   1, 1, 0, as_stream(stream), arguments, nullptr);
  }

  void enqueue_transfer(Handle stream, void* to, const void* from, std::size_t bytes) override {
    transfer_(reinterpret_cast<CUdeviceptr>(to), reinterpret_cast<CUdeviceptr>(from), bytes, as_stream(stream));
  }

  void enqueue_wait(Handle stream, Handle event) override {
    stream_wait_(as_stream(stream), static_cast<CUevent>(event), CU_EVENT_WAIT_DEFAULT);
  }

  void enqueue_call(Handle stream, HostFunction function, void* argument) override {
    launch_host_function_(as_stream(stream), function, argument);
  }

  void enqueue_operations(Handle stream, std::span<const MemoryOperation> operations) override {
    std::array<CUstreamBatchMemOpParams, 4> batch{};
    for (std::size_t i = 0; i < operations.size(); ++i) batch.at(i) = translate(operations[i]);
    batch_operations_(as_stream(stream), static_cast<unsigned>(operations.size()), batch.data(), 0);
  }

  Handle create_stream() override {
    CUstream stream = nullptr;
    stream_create_(&stream, CU_STREAM_NON_BLOCKING);
    return stream;
  }

  void destroy_stream(Handle stream) noexcept override { stream_destroy_.unchecked(as_stream(stream)); }

  // The relaxed mode forbids nothing to other threads. An instance that is destroyed in flight finishes its launch.
  void launch_as_graph(Handle stream, const std::function<void()>& enqueue) override {
    begin_capture_(as_stream(stream), CU_STREAM_CAPTURE_MODE_RELAXED);
    CUgraph graph = nullptr;
    try {
      enqueue();
    } catch (...) {
      if (end_capture_.unchecked(as_stream(stream), &graph) == CUDA_SUCCESS) graph_destroy_.unchecked(graph);
      throw;
    }
    end_capture_(as_stream(stream), &graph);
    const std::shared_ptr<void> captured(graph, graph_destroy_.unchecked);
    CUgraphExec instance = nullptr;
    instantiate_(&instance, graph, 0);
    const std::shared_ptr<void> instantiated(instance, instance_destroy_.unchecked);
    graph_launch_(instance, as_stream(stream));
  }

 private:
  static CUstream as_stream(Handle stream) { return static_cast<CUstream>(stream); }

  static bool is_open_to(const CUDA_MEM_ALLOC_NODE_PARAMS& allocation, int device) {
    const auto is_device = [&](const CUmemLocation& location) {
      return location.type == CU_MEM_LOCATION_TYPE_DEVICE && location.id == device;
    };
    return is_device(allocation.poolProps.location) ||
           std::ranges::any_of(
               std::span(allocation.accessDescs, allocation.accessDescCount), [&](const CUmemAccessDesc& access) {
                 return is_device(access.location) && access.flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
               });
  }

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

  Library library_;
  std::mutex lasting_mutex_;
  std::vector<std::pair<int, Handle>> lasting_contexts_;

  HOSTMOE_CUDA_FUNCTION(device_get_, cuDeviceGet, 2000);
  HOSTMOE_CUDA_FUNCTION(primary_retain_, cuDevicePrimaryCtxRetain, 7000);
  HOSTMOE_CUDA_FUNCTION(primary_release_, cuDevicePrimaryCtxRelease, 11000);
  HOSTMOE_CUDA_FUNCTION(context_current_, cuCtxGetCurrent, 4000);
  HOSTMOE_CUDA_FUNCTION(context_device_, cuCtxGetDevice, 2000);
  HOSTMOE_CUDA_FUNCTION(context_id_, cuCtxGetId, 12000);
  HOSTMOE_CUDA_FUNCTION(context_push_, cuCtxPushCurrent, 4000);
  HOSTMOE_CUDA_FUNCTION(context_pop_, cuCtxPopCurrent, 4000);
  HOSTMOE_CUDA_FUNCTION(exchange_capture_mode_, cuThreadExchangeStreamCaptureMode, 10010);
  HOSTMOE_CUDA_FUNCTION(module_load_, cuModuleLoadData, 2000);
  HOSTMOE_CUDA_FUNCTION(module_function_, cuModuleGetFunction, 2000);
  HOSTMOE_CUDA_FUNCTION(module_unload_, cuModuleUnload, 2000);
  HOSTMOE_CUDA_FUNCTION(host_allocate_, cuMemHostAlloc, 2020);
  HOSTMOE_CUDA_FUNCTION(host_free_, cuMemFreeHost, 2000);
  HOSTMOE_CUDA_FUNCTION(pointer_attribute_, cuPointerGetAttribute, 4000);
  HOSTMOE_CUDA_FUNCTION(pointer_attributes_, cuPointerGetAttributes, 7000);
  HOSTMOE_CUDA_FUNCTION(event_create_, cuEventCreate, 2000);
  HOSTMOE_CUDA_FUNCTION(event_destroy_, cuEventDestroy, 4000);
  HOSTMOE_CUDA_FUNCTION(event_record_, cuEventRecord, 2000);
  HOSTMOE_CUDA_FUNCTION(event_query_, cuEventQuery, 2000);
  HOSTMOE_CUDA_FUNCTION(event_synchronize_, cuEventSynchronize, 2000);
  HOSTMOE_CUDA_FUNCTION(transfer_, cuMemcpyAsync, 4000);
  HOSTMOE_CUDA_FUNCTION(stream_create_, cuStreamCreate, 2000);
  HOSTMOE_CUDA_FUNCTION(stream_destroy_, cuStreamDestroy, 4000);
  HOSTMOE_CUDA_FUNCTION(stream_context_, cuStreamGetCtx, 9020);
  HOSTMOE_CUDA_FUNCTION(stream_id_, cuStreamGetId, 12000);
  HOSTMOE_CUDA_FUNCTION(stream_wait_, cuStreamWaitEvent, 3020);
  HOSTMOE_CUDA_FUNCTION(capture_info_, cuStreamGetCaptureInfo, 11030);
  HOSTMOE_CUDA_FUNCTION(begin_capture_, cuStreamBeginCapture, 10010);
  HOSTMOE_CUDA_FUNCTION(end_capture_, cuStreamEndCapture, 10000);
  HOSTMOE_CUDA_FUNCTION(graph_destroy_, cuGraphDestroy, 10000);
  HOSTMOE_CUDA_FUNCTION(instantiate_, cuGraphInstantiateWithFlags, 11040);
  HOSTMOE_CUDA_FUNCTION(instance_destroy_, cuGraphExecDestroy, 10000);
  HOSTMOE_CUDA_FUNCTION(graph_launch_, cuGraphLaunch, 10000);
  HOSTMOE_CUDA_FUNCTION(object_create_, cuUserObjectCreate, 11030);
  HOSTMOE_CUDA_FUNCTION(object_release_, cuUserObjectRelease, 11030);
  HOSTMOE_CUDA_FUNCTION(graph_retain_, cuGraphRetainUserObject, 11030);
  HOSTMOE_CUDA_FUNCTION(graph_nodes_, cuGraphGetNodes, 10000);
  HOSTMOE_CUDA_FUNCTION(node_type_, cuGraphNodeGetType, 10000);
  HOSTMOE_CUDA_FUNCTION(node_allocation_, cuGraphMemAllocNodeGetParams, 11040);
  HOSTMOE_CUDA_FUNCTION(launch_kernel_, cuLaunchKernel, 4000);
  HOSTMOE_CUDA_FUNCTION(launch_host_function_, cuLaunchHostFunc, 10000);
  HOSTMOE_CUDA_FUNCTION(batch_operations_, cuStreamBatchMemOp, 11070);
};

}  // namespace

std::unique_ptr<Driver> Driver::open() { return std::make_unique<LoadedDriver>(); }

}  // namespace hostmoe::cuda
