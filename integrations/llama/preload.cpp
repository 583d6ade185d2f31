// Turns the plug-in on through LD_PRELOAD. llama.cpp reads GGML_BACKEND_PATH only under some flags, and goes on without
// a word if the plug-in is missing. This library needs nothing of ggml to load, so other programs can inherit it.
#include <dlfcn.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <string_view>

#include "hostmoe/export.h"

namespace {

// NOLINTBEGIN(concurrency-mt-unsafe): both functions run before the program starts any thread

std::filesystem::path plugin_path() {
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(plugin_path), &self);
  return std::filesystem::path(self.dli_fname).replace_filename(HOSTMOE_PLUGIN_NAME);
}

[[noreturn]] void stop(const char* reason) {
  std::fprintf(stderr, "hostmoe: %s\n", reason);
  std::exit(1);
}

// Flags such as `-ot exps=HOSTMOE` are read before llama_backend_init.
[[gnu::constructor]] void announce_plugin() {
  if (dlsym(RTLD_NEXT, "llama_backend_init") != nullptr) {
    setenv("GGML_BACKEND_PATH", plugin_path().c_str(), 0);
  } else if (const std::string_view name = program_invocation_short_name;
             name == "llama-server" || name == "llama-cli" || name == "llama-bench") {
    stop("this llama.cpp was built without shared libraries, so it cannot load the plug-in");
  }
}

// NOLINTEND(concurrency-mt-unsafe)

}  // namespace

extern "C" HOSTMOE_API void llama_backend_init() {
  void* init = dlsym(RTLD_NEXT, "llama_backend_init");
  void* load = dlsym(RTLD_NEXT, "ggml_backend_load");
  if (init == nullptr || load == nullptr) stop("cannot find llama.cpp's libraries in this program");
  reinterpret_cast<void (*)()>(init)();
  if (reinterpret_cast<void* (*)(const char*)>(load)(plugin_path().c_str()) == nullptr) {
    std::fprintf(stderr, "hostmoe: %s did not load\n", plugin_path().c_str());
    stop("build it for this llama.cpp, or run without LD_PRELOAD");
  }
}
