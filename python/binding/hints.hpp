// Gives the generated stubs, and help(), more exact types than nanobind can tell from C++.
//
// An array reaches us as any Python object, so that our own checks can name it in their errors, and nanobind would call
// it `object`. A parameter of the type Hinted<T, ...> is converted as a T is, but shown as the given Python type. The
// names that begin with an underscore are defined in stubs.patterns, or by declare_literal.
#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nanobind/nanobind.h>

#include <string>
#include <utility>

namespace hostmoe::python {

namespace nb = nanobind;
using nb::detail::const_name;

template <class T, auto kPythonType>
struct Hinted {
  operator const T&() const { return value; }  // NOLINT(google-explicit-constructor): it stands for a T
  T value;
};

using AnyArray = Hinted<nb::handle, const_name("_Array")>;
using AnyResult = Hinted<nb::object, const_name("typing.Any")>;

// Gives the stubs a Literal of these strings under that name. stubgen would drop the quotes from a real typing.Literal,
// so the module gets an object that brings its own declaration.
template <class Names>
void declare_literal(nb::module_& module, const char* name, const Names& names) {
  nb::dict members;
  members["__nb_signature__"] = fmt::format("{}: TypeAlias = Literal['{}']", name, fmt::join(names, "', '")).c_str();
  module.attr(name) = nb::builtins()["type"](name, nb::tuple(), members)();
}

// Binds a class that type checkers should not let users derive from.
template <class T, class... Extra>
nb::class_<T> final_class(nb::module_& module, const std::string& name, const Extra&... extra) {
  return nb::class_<T>(module, name.c_str(), nb::sig(("@typing.final\nclass " + name + "()").c_str()), extra...);
}

}  // namespace hostmoe::python

template <class T, auto kPythonType>
struct nanobind::detail::type_caster<hostmoe::python::Hinted<T, kPythonType>> {
  using Hinted = hostmoe::python::Hinted<T, kPythonType>;
  NB_TYPE_CASTER(Hinted, kPythonType)

  bool from_python(handle source, std::uint32_t flags, cleanup_list* cleanup) noexcept {
    make_caster<T> caster;
    if (!caster.from_python(source, flags, cleanup)) return false;
    value.value = std::move(caster.value);
    return true;
  }

  static handle from_cpp(const Hinted& hinted, rv_policy policy, cleanup_list* cleanup) noexcept {
    return make_caster<T>::from_cpp(hinted.value, policy, cleanup);
  }
};
