#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "cpu_backend/moe/store/holding.hpp"
#include "python/binding/binding.hpp"
#include "settings/environment.hpp"

namespace {

const char* name_of(hostmoe::ErrorKind kind) {
  using enum hostmoe::ErrorKind;
  switch (kind) {
    case invalid_argument: return "invalid_argument";
    case bad_file: return "bad_file";
    case unsupported: return "unsupported";
    case unknown_architecture: return "unknown_architecture";
    case out_of_memory: return "out_of_memory";
    case shut_down: return "shut_down";
    case cancelled: return "cancelled";
    case other: break;
  }
  return "other";
}

}  // namespace

// NOLINTNEXTLINE: the macro's own code
NB_MODULE(_core, module) {
  using namespace hostmoe::python;
  nb::set_leak_warnings(false);  // daemon threads and PyTorch keep objects beyond the interpreter's end
  module.attr("__version__") = HOSTMOE_VERSION;

  static const nb::handle error_type = nb::object(nb::module_::import_("hostmoe._error").attr("Error")).release();
  nb::register_exception_translator([](const std::exception_ptr& exception, void* /*payload*/) {
    guard_thread_at_exit();
    try {
      std::rethrow_exception(exception);
    } catch (const hostmoe::Error& error) {
      const nb::str message = decoded(error.what());
      PyErr_SetObject(error_type.ptr(), error_type(message, nb::arg("kind") = name_of(error.kind())).ptr());
    }
  });

  // The adapters ask this about a whole model before its first layer is loaded.
  module.def("_check_free_memory", [](std::size_t bytes) { hostmoe::moe::check_free_memory({.weights = bytes}); });

  // The plug-ins' entry points ask this first, so a misspelt HOSTMOE_VLLM gets its warning though no backend starts.
  module.def(
      "_setting",
      [](const std::string& name) {
        log_warnings(hostmoe::settings::new_warnings());
        return hostmoe::settings::read(name);
      },
      kGuarded, nb::arg("name"));

  bind_weights(module);
  bind_future(module);
  bind_matrix_copy(module);
  bind_layer(module);
  bind_backend(module);
  bind_gpu_tier(module);
}
