// The library that LD_PRELOAD names. It needs nothing but libc, and does nothing in a program without ggml.
#include <link.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string_view>

#include "integrations/llama/hooks.hpp"
#include "integrations/llama/symbols.hpp"

namespace hostmoe::llama {
namespace {

char plugin_path[PATH_MAX + sizeof HOSTMOE_PLUGIN_NAME];

// The program may change its folder later, and LD_PRELOAD may name a link.
[[gnu::constructor]] void find_plugin() {
  const int error = errno;
  Dl_info self{};
  if (dladdr(plugin_path, &self) != 0 && realpath(self.dli_fname, plugin_path) != nullptr)
    std::memcpy(std::strrchr(plugin_path, '/') + 1, HOSTMOE_PLUGIN_NAME, sizeof HOSTMOE_PLUGIN_NAME);
  errno = error;
}

// Null if the plug-in does not load.
const Hooks* hooks() {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  static const Hooks* loaded = nullptr;
  pthread_once(&once, [] {
    if (void* plugin = dlopen(plugin_path, RTLD_NOW | RTLD_LOCAL))
      loaded = static_cast<const Hooks*>(dlsym(plugin, "hostmoe_llama_hooks"));
    // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps this message for each thread
    if (loaded == nullptr) std::fprintf(stderr, "hostmoe: off, since %s. Install hostmoe again.\n", dlerror());
  });
  return loaded;
}

void* unless_ours(void* function) {
  Dl_info theirs{};
  Dl_info ours{};
  if (function == nullptr || dladdr(function, &theirs) == 0 || dladdr(plugin_path, &ours) == 0) return nullptr;
  return theirs.dli_fbase != ours.dli_fbase ? function : nullptr;
}

// The list of libraries may be read only under the loader's lock, and none may be opened under it.
struct LibraryName {
  int index;
  char path[PATH_MAX];

  bool read() {
    const auto visit = [](dl_phdr_info* library, std::size_t /*size*/, void* self) {
      auto& wanted = *static_cast<LibraryName*>(self);
      if (wanted.index-- > 0) return 0;
      std::snprintf(wanted.path, sizeof wanted.path, "%s", library->dlpi_name);
      return 1;
    };
    return dl_iterate_phdr(visit, this) != 0;
  }
};

// The function that the caller would have reached without us. Its own libraries come first, since a process may hold
// several copies of ggml. After a tail call the caller is not the library that named the function, so all are searched.
void* find_stock(const char* name, const void* caller) {
  const auto in = [name](void* library) { return library != nullptr ? unless_ours(dlsym(library, name)) : nullptr; };
  void* function = in(library_at(caller));
  if (function == nullptr) function = dlsym(RTLD_NEXT, name);
  for (int index = 0; function == nullptr; ++index) {
    LibraryName each{index, {}};
    if (!each.read()) break;
    void* library = each.path[0] != '\0' ? dlopen(each.path, RTLD_LAZY | RTLD_NOLOAD) : nullptr;
    function = in(library);
    if (function == nullptr && library != nullptr) dlclose(library);
  }
  return function;
}

// A search takes microseconds, and some of ggml's functions are called a thousand times for each token. So this
// remembers what was found for each calling library, of which there are only a few.
class StockFunction {
 public:
  constexpr explicit StockFunction(const char* name) : name_(name) {}

  template <class Function>
  Function for_caller(const void* caller) {
    const auto address = reinterpret_cast<std::uintptr_t>(caller);
    for (const Known& each : known_) {
      if (address <= each.last_caller && address >= each.first) return reinterpret_cast<Function>(each.function);
    }
    return reinterpret_cast<Function>(search(caller));
  }

 private:
  // All addresses from a library's start to a caller within it belong to that library. `last_caller` is written last.
  struct Known {
    std::atomic<std::uintptr_t> first = 0;
    std::atomic<std::uintptr_t> last_caller = 0;
    void* function = nullptr;
  };

  void* search(const void* caller) {
    void* function = find_stock(name_, caller);
    if (function == nullptr) {
      std::fprintf(stderr, "hostmoe: this program calls %s, but has loaded no ggml\n", name_);
      std::abort();
    }
    Dl_info library{};
    if (dladdr(caller, &library) == 0) return function;
    const auto first = reinterpret_cast<std::uintptr_t>(library.dli_fbase);
    for (Known& each : known_) {
      std::uintptr_t seen = 0;
      if (each.first.compare_exchange_strong(seen, first)) {
        each.function = function;
      } else if (seen != first) {
        continue;
      } else if (each.last_caller == 0) {
        break;  // Another thread is filling it in.
      }
      each.last_caller = std::max(each.last_caller.load(), reinterpret_cast<std::uintptr_t>(caller));
      break;
    }
    return function;
  }

  const char* name_;
  Known known_[16];
};
constinit StockFunction stock_compute("ggml_graph_compute");
constinit StockFunction stock_supports("ggml_backend_dev_supports_op");
constinit StockFunction stock_barrier("ggml_barrier");

using OpenFile = std::FILE* (*)(const char*, const char*);

// They are looked up at the start, because dlsym takes the loader's lock and clears the program's dlerror. Only another
// library's constructor can open a file before that.
struct LibcFunction {
  const char* name;
  std::atomic<OpenFile> found = nullptr;

  OpenFile get() {
    if (found == nullptr) found = reinterpret_cast<OpenFile>(dlsym(RTLD_NEXT, name));
    return found;
  }
};
constinit LibcFunction libc_fopen{"fopen"};
constinit LibcFunction libc_fopen64{"fopen64"};

[[gnu::constructor]] void find_libcs_functions() {
  libc_fopen.get();
  libc_fopen64.get();
}

// A llama.cpp that is built into its program never calls us. The only sign of one is that it opens a model.
std::FILE* open_file(LibcFunction& function, const char* path, const char* mode, const void* caller) {
  static std::atomic<bool> has_checked = false;
  if (path != nullptr && std::string_view(path).ends_with(".gguf") && mode[0] == 'r' && !has_checked.exchange(true) &&
      find_stock("ggml_init", caller) == nullptr) {
    std::fprintf(stderr,
                 "hostmoe: off in %s, which opens a model without ggml's shared libraries. If that is a static "
                 "llama.cpp, use one of its release archives or packages instead.\n",
                 program_invocation_short_name);
  }
  return function.get()(path, mode);
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): libc's names are reserved ones
extern "C" {

HOSTMOE_API int ggml_graph_compute(Graph* graph, Plan* plan) {
  const auto stock = stock_compute.for_caller<ComputeGraph>(__builtin_return_address(0));
  return hooks() != nullptr ? hooks()->compute_graph(stock, graph, plan) : stock(graph, plan);
}

HOSTMOE_API bool ggml_backend_dev_supports_op(Device* device, const Tensor* node) {
  const void* caller = __builtin_return_address(0);
  const auto stock = stock_supports.for_caller<SupportsNode>(caller);
  return hooks() != nullptr ? hooks()->supports_node(stock, caller, device, node) : stock(device, node);
}

// It has one parameter today. The others pass on whatever a later version may add.
HOSTMOE_API void ggml_barrier(void* pool, void* second, void* third, void* fourth) {
  if (hooks() != nullptr && hooks()->meet(pool)) return;
  stock_barrier.for_caller<decltype(&ggml_barrier)>(__builtin_return_address(0))(pool, second, third, fourth);
}

HOSTMOE_API std::FILE* fopen(const char* path, const char* mode) {
  return open_file(libc_fopen, path, mode, __builtin_return_address(0));
}

HOSTMOE_API std::FILE* fopen64(const char* path, const char* mode) {
  return open_file(libc_fopen64, path, mode, __builtin_return_address(0));
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace hostmoe::llama
