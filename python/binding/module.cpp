#include "python/binding/binding.hpp"

// NOLINTNEXTLINE: the macro's own code
NB_MODULE(_core, module) {
  using namespace hostmoe::python;
  nb::set_leak_warnings(false);  // daemon threads and PyTorch keep objects beyond the interpreter's end
  module.attr("__version__") = HOSTMOE_VERSION;

  // A message may quote bytes of a file or a path that are no UTF-8.
  static const nb::handle error_type = PyErr_NewException("hostmoe.Error", PyExc_RuntimeError, nullptr);
  module.attr("Error") = error_type;
  nb::register_exception_translator([](const std::exception_ptr& exception, void* /*payload*/) {
    try {
      std::rethrow_exception(exception);
    } catch (const hostmoe::Error& error) {
      const std::string_view text = error.what();
      const nb::object message = nb::steal(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "backslashreplace"));
      PyErr_SetObject(error_type.ptr(), message.ptr());
    }
  });

  bind_weights(module);
  bind_layer(module);
  bind_backend(module);
}
