#include "cpu_backend/cuda/library.hpp"

#include <dlfcn.h>

#include <string_view>

#include "base/errors.hpp"

namespace hostmoe::cuda {
namespace {

[[noreturn]] void throw_unavailable(std::string_view cause) { throw unsupported("CUDA is not available: {}", cause); }

// The library is never closed, because its threads may outlive every backend.
PFN_cuGetProcAddress_v12000 open_library() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (library == nullptr) throw_unavailable(dlerror());  // NOLINT(concurrency-mt-unsafe): it is per thread
  void* entry = dlsym(library, "cuGetProcAddress_v2");
  if (entry == nullptr) throw_unavailable("the driver is older than CUDA 12");
  return reinterpret_cast<PFN_cuGetProcAddress_v12000>(entry);
}

}  // namespace

Library::Library()
    : get_entry_(open_library()),
      error_string_(reinterpret_cast<PFN_cuGetErrorString_v6000>(find("cuGetErrorString", 6000))) {
  const CUresult result = reinterpret_cast<PFN_cuInit_v2000>(find("cuInit", 2000))(0);
  try {
    check(result, "cuInit");
  } catch (const Error& error) {
    throw_unavailable(error.what());
  }
}

void* Library::find(const char* name, int version) const {
  void* entry = nullptr;
  if (get_entry_(name, &entry, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, nullptr) != CUDA_SUCCESS ||
      entry == nullptr) {
    throw_unavailable(fmt::format("the driver lacks {}", name));
  }
  return entry;
}

void Library::check(CUresult result, const char* call) const {
  if (result == CUDA_SUCCESS) return;
  const char* text = nullptr;
  error_string_(result, &text);
  throw Error(
      result == CUDA_ERROR_OUT_OF_MEMORY ? ErrorKind::out_of_memory : ErrorKind::other,
      fmt::format("{} failed: {} (CUDA error {})", call, text != nullptr ? text : "unknown", static_cast<int>(result)));
}

}  // namespace hostmoe::cuda
