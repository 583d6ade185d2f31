#include "bench/gpu.hpp"

#include <cuda.h>
#include <dlfcn.h>
#include <fmt/format.h>

#include <array>
#include <bit>

#include "hostmoe/error.hpp"

namespace hostmoe::bench {
namespace {

void* find_symbol(const char* name) {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  void* symbol = library != nullptr ? dlsym(library, name) : nullptr;
  if (symbol == nullptr)
    throw Error(fmt::format("CUDA is not available: {}", dlerror()));  // NOLINT(concurrency-mt-unsafe)
  return symbol;
}

void check(CUresult result, const char* call) {
  if (result != CUDA_SUCCESS) throw Error(fmt::format("{} failed with CUDA error {}", call, static_cast<int>(result)));
}

// The name passes through a second macro so that cuda.h can first give it its version suffix.
#define HOSTMOE_QUOTE(name) #name
#define HOSTMOE_CU(name)                                                                              \
  [] {                                                                                                \
    static const auto kEntry = reinterpret_cast<decltype(&(name))>(find_symbol(HOSTMOE_QUOTE(name))); \
    return kEntry;                                                                                    \
  }()
#define HOSTMOE_CHECKED(name, ...) check(HOSTMOE_CU(name)(__VA_ARGS__), #name)

CUstream raw(Stream stream) { return static_cast<CUstream>(stream.handle); }
CUdeviceptr address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

}  // namespace

Gpu::Gpu(int device) {
  CUcontext context = nullptr;
  HOSTMOE_CHECKED(cuInit, 0);
  HOSTMOE_CHECKED(cuDeviceGet, &device_, device);
  HOSTMOE_CHECKED(cuDevicePrimaryCtxRetain, &context, device_);
  context_ = context;
}

// NOLINTNEXTLINE(bugprone-exception-escape): only a driver without these functions would throw
Gpu::~Gpu() {
  HOSTMOE_CU(cuCtxSetCurrent)(static_cast<CUcontext>(context_));
  resources_.clear();
  HOSTMOE_CU(cuCtxSetCurrent)(nullptr);
  HOSTMOE_CU(cuDevicePrimaryCtxRelease)(device_);
}

void Gpu::make_current() const { HOSTMOE_CHECKED(cuCtxSetCurrent, static_cast<CUcontext>(context_)); }

int Gpu::count() {
  int devices = 0;
  HOSTMOE_CHECKED(cuInit, 0);
  HOSTMOE_CHECKED(cuDeviceGetCount, &devices);
  return devices;
}

std::string Gpu::name() const {
  std::array<char, 256> text{};
  HOSTMOE_CHECKED(cuDeviceGetName, text.data(), text.size(), device_);
  return text.data();
}

void* Gpu::allocate(std::size_t bytes) {
  make_current();
  CUdeviceptr memory = 0;
  HOSTMOE_CHECKED(cuMemAlloc, &memory, bytes);
  return resources_
      .emplace_back(std::bit_cast<void*>(memory),
                    [](void* held) {
                      HOSTMOE_CU(cuMemFree)
                      (address(held));
                    })
      .get();
}

void* Gpu::allocate_pinned_bytes(std::size_t bytes) {
  make_current();
  void* memory = nullptr;
  HOSTMOE_CHECKED(cuMemHostAlloc, &memory, bytes, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP);
  return resources_.emplace_back(memory, HOSTMOE_CU(cuMemFreeHost)).get();
}

Stream Gpu::new_stream() {
  make_current();
  CUstream stream = nullptr;
  HOSTMOE_CHECKED(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
  return Stream(resources_.emplace_back(stream, HOSTMOE_CU(cuStreamDestroy)).get());
}

void Gpu::copy(Stream stream, void* to, const void* from, std::size_t bytes) const {
  make_current();
  HOSTMOE_CHECKED(cuMemcpyAsync, address(to), address(from), bytes, raw(stream));
}

void Gpu::synchronize(Stream stream) const {
  make_current();
  HOSTMOE_CHECKED(cuStreamSynchronize, raw(stream));
}

void Gpu::hold(Stream stream, const std::uint32_t* word) const {
  make_current();
  HOSTMOE_CHECKED(cuStreamWaitValue32, raw(stream), address(word), 1, CU_STREAM_WAIT_VALUE_GEQ);
}

// In the global mode, which is the strictest about what other calls may do meanwhile.
Gpu::Graph Gpu::capture(Stream stream, const std::function<void()>& enqueue) const {
  make_current();
  CUgraph graph = nullptr;
  HOSTMOE_CHECKED(cuStreamBeginCapture, raw(stream), CU_STREAM_CAPTURE_MODE_GLOBAL);
  try {
    enqueue();
  } catch (...) {
    if (HOSTMOE_CU(cuStreamEndCapture)(raw(stream), &graph) == CUDA_SUCCESS) HOSTMOE_CU(cuGraphDestroy)(graph);
    throw;
  }
  HOSTMOE_CHECKED(cuStreamEndCapture, raw(stream), &graph);
  const std::shared_ptr<void> captured(graph, HOSTMOE_CU(cuGraphDestroy));
  CUgraphExec instance = nullptr;
  HOSTMOE_CHECKED(cuGraphInstantiateWithFlags, &instance, graph, 0);
  return {instance, HOSTMOE_CU(cuGraphExecDestroy)};
}

void Gpu::launch(const Graph& graph, Stream stream) const {
  make_current();
  HOSTMOE_CHECKED(cuGraphLaunch, static_cast<CUgraphExec>(graph.get()), raw(stream));
}

}  // namespace hostmoe::bench
