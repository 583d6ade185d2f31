// Finds ggml's functions by name. A host such as Python may have opened ggml in a scope of its own, where a plain dlsym
// does not look.
#pragma once

#include <dlfcn.h>

namespace hostmoe::llama {

// The library that holds this address, with those that it needs. It is null for the program itself. The handle is
// never closed, so that the functions found through it stay valid.
inline void* library_at(const void* address) {
  Dl_info found{};
  return dladdr(address, &found) != 0 ? dlopen(found.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : nullptr;
}

// Null if neither that library nor the program has the function.
template <class Function = void*>
Function find_function(void* library, const char* name) {
  void* function = library != nullptr ? dlsym(library, name) : nullptr;
  return reinterpret_cast<Function>(function != nullptr ? function : dlsym(RTLD_DEFAULT, name));
}

}  // namespace hostmoe::llama
