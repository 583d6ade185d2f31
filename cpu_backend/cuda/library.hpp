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

template <class Pointer>
struct Function;

// One of the driver's functions. The version selects the signature, so it must be that of the pointer's type.
template <class... Parameters>
struct Function<CUresult (*)(Parameters...)> {
  Function(const Library& from, const char* its_name, int version)
      : library(from), name(its_name), unchecked(reinterpret_cast<decltype(unchecked)>(from.find(name, version))) {}

  // Throws Error, naming the function, if it fails.
  void operator()(Parameters... arguments) const { check(unchecked(arguments...)); }
  void check(CUresult result) const { library.check(result, name); }

  const Library& library;
  const char* name;
  CUresult (*unchecked)(Parameters...);  // This is for cleaning up, and for failures that are expected.
};

}  // namespace hostmoe::cuda
