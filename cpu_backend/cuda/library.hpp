// Opens the CUDA driver's library at run time, and finds its functions. The library, the benchmarks and the tests all
// go through it. Failures throw Error.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

namespace hostmoe::cuda {

class Library {
 public:
  // This also initializes the driver.
  Library();

  [[nodiscard]] void* find(const char* name, int version) const;

  // Does nothing for a success. `call` names the function for the message.
  void check(CUresult result, const char* call) const;

 private:
  PFN_cuGetProcAddress_v12000 get_entry_;
  PFN_cuGetErrorString_v6000 error_string_;
};

}  // namespace hostmoe::cuda

// Declares a member that points to one of the driver's functions, in a class whose earlier member `library_` is a
// Library. The version selects the signature, so each function is asked for at the version of its type.
#define HOSTMOE_CUDA_FUNCTION(member, name, version) \
  PFN_##name##_v##version member = reinterpret_cast<PFN_##name##_v##version>(library_.find(#name, version))
