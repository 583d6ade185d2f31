// What the files of the extension share. The build makes _core.pyi from the signatures and docstrings in them.
#pragma once

#include <fmt/format.h>
#include <nanobind/nanobind.h>

#include <initializer_list>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "hostmoe/hostmoe.hpp"
#include "python/binding/array.hpp"
#include "python/binding/gil.hpp"
#include "python/binding/hints.hpp"
#include "python/binding/repr.hpp"

namespace hostmoe::python {

void bind_weights(nb::module_& module);
void bind_backend(nb::module_& module);
void bind_future(nb::module_& module);
void bind_matrix_copy(nb::module_& module);
void bind_layer(nb::module_& module);
void bind_gpu_tier(nb::module_& module);

// Hands them to `logging`.
void log_warnings(const std::vector<std::string>& warnings);

// The library never holds a Python object, so that none of its threads needs the GIL.
struct PyExperts {
  Experts experts;
  std::vector<Array> arrays{};
  GuardedDestruction guard{};
};

struct PyBackend {
  PyBackend(BackendOptions options, bool shares);

  // Hands what the library has warned of to `logging`.
  void log_warnings();

  // Each call comes here first, with the GIL.
  void note_call(bool is_on_stream);

  std::mutex warnings_mutex;
  std::vector<std::string> warnings;
  std::optional<Backend> backend;  // unset only until it is constructed
  bool shares_cores;
  std::chrono::steady_clock::time_point host_calls_expected_until;
  int replaceable_workers = 0;  // See OpenMp::run.

  // These are for the repr, which must work where the backend refuses to answer, as in a child of fork().
  std::string description;
  bool is_shut_down = false;
};

// A MatrixCopy whose destinations are still Python's objects: arrays, or addresses as integers.
struct PyMatrixCopy {
  // Returns it with its arrays, and adds those that are Python's to `kept`.
  [[nodiscard]] MatrixCopy with_arrays(const Layer& layer, std::vector<Array>& kept) const;

  MatrixCopy copy;
  nb::object codes;
  nb::object scales;
  nb::object zero_points;
  GuardedDestruction guard{};
};

// Makes Python's Layer, which keeps `source` alive. `options` describes how it was loaded.
nb::object wrap_layer(PyBackend& backend, Layer layer, nb::object source, std::string options, std::string description);

// The name and the sizes, as the reprs of Experts and of a Layer begin.
std::string describe_sizes(const Experts& experts, int count);

// The reverse. It throws TypeError for any other object.
const Layer& layer_of(nb::handle object);

using AnyStream = Hinted<nb::handle, const_name("int | _TorchStream")>;
void* stream_handle(nb::handle stream);

// The enumerator at the place that `value` has in `names`.
template <class Enum, class Names = std::initializer_list<std::string_view>>
Enum choice(std::string_view argument, std::string_view value, const Names& names) {
  std::string offered;
  for (int index = 0; const std::string_view name : names) {
    if (name == value) return static_cast<Enum>(index);
    offered += fmt::format("{}'{}'", index++ > 0 ? ", " : "", name);
  }
  throw nb::value_error(fmt::format("{} must be one of {}, not '{}'", argument, offered, value).c_str());
}

}  // namespace hostmoe::python
