// How the binding's objects print. Debuggers and tracebacks ask at any time, so a repr neither raises nor waits.
#pragma once

#include <fmt/format.h>
#include <nanobind/nanobind.h>

#include <string>
#include <string_view>

namespace hostmoe::python {

namespace nb = nanobind;

// A path or a name may have bytes that are no UTF-8.
inline nb::str decoded(std::string_view bytes) {
  return nb::steal<nb::str>(PyUnicode_DecodeUTF8(bytes.data(), std::ssize(bytes), "backslashreplace"));
}

// As Python would write the string.
inline std::string in_quotes(std::string_view bytes) { return nb::repr(decoded(bytes)).c_str(); }

// Makes a __repr__ of the form Class(what `describe` returns). It also serves an object whose __init__ has failed.
template <class T, class Describe>
auto repr_with(Describe describe) {
  return [describe](nb::handle self) {
    if (!nb::isinstance<T>(self)) throw nb::type_error("__repr__ needs an object of its own class");
    const std::string inside = nb::inst_ready(self) ? describe(*nb::inst_ptr<T>(self)) : "not initialized";
    return decoded(fmt::format("{}({})", nb::str(self.type().attr("__name__")).c_str(), inside));
  };
}

}  // namespace hostmoe::python
