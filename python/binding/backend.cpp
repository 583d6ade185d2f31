// Backend and its loads.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <utility>

#include "python/binding/binding.hpp"
#include "python/binding/gil.hpp"
#include "settings/table.hpp"

namespace hostmoe::python {
namespace {

using namespace nb::literals;

void make_backend(PyBackend* self, int threads, std::vector<int> cpus, std::vector<int> nodes, int rank, int ranks,
                  bool pin, bool share_cores, std::optional<int> spin_us, std::string isa, std::string_view handoff,
                  int staging_tokens, std::size_t workspace_limit, bool huge_pages, bool graphs_share_staging) {
  BackendOptions options{.threads = threads,
                         .cpus = std::move(cpus),
                         .nodes = std::move(nodes),
                         .rank = rank,
                         .ranks = ranks,
                         .pin = pin,
                         .isa = std::move(isa),
                         .handoff = choice<Handoff>("handoff", handoff, settings::kHandoffs),
                         .staging_tokens = staging_tokens,
                         .workspace_limit = workspace_limit,
                         .huge_pages = huge_pages,
                         .graphs_share_staging = graphs_share_staging};
  if (spin_us) options.spin_budget = std::chrono::microseconds(*spin_us);
  new (self) PyBackend(std::move(options), share_cores);
  self->backend->share_cores(share_cores);
}

// None leaves an option to the environment.
nb::object load(PyBackend& self, const PyExperts& experts, std::optional<bool> precise,
                std::optional<std::string_view> kernels, std::optional<std::string_view> layout,
                std::optional<int> quantize_bits, std::vector<int> expert_map, std::vector<int> left_out,
                bool check_memory, nb::handle progress) {
  LayerOptions options{
      .precise = precise.value_or(false),
      .kernels = kernels ? choice<Kernels>("kernels", *kernels, settings::kKernels) : LayerOptions{}.kernels,
      .layout = layout ? choice<Layout>("layout", *layout, settings::kLayouts) : LayerOptions{}.layout,
      .quantize_bits = quantize_bits.value_or(0),
      .expert_map = std::move(expert_map),
      .left_out = std::move(left_out),
      .check_memory = check_memory,
      .from_environment = {!precise.has_value(), !kernels, !layout, !quantize_bits.has_value()}};
  Layer layer = [&] {
    const WithoutGil released;
    options.progress = [&](int done, int total) {
      released.with_gil([&] {
        if (PyErr_CheckSignals() != 0) throw nb::python_error();
        progress(done, total);
      });
    };
    return self.backend->load(experts.experts, options);
  }();
  self.log_warnings();
  return wrap_layer(self, std::move(layer), options.layout == Layout::in_place ? nb::find(experts) : nb::object());
}

void bind_info(nb::module_& module) {
  nb::class_<BackendInfo>(module, "BackendInfo")
      .def_ro("isa", &BackendInfo::isa)
      .def_ro("pinned", &BackendInfo::pinned)
      .def_ro("notes", &BackendInfo::notes, kGuarded)
      .def_ro("warnings", &BackendInfo::warnings, kGuarded)
      .def_prop_ro(
          "cpus",
          [](const BackendInfo& self) {
            std::vector<int> cpus(self.workers.size());
            std::ranges::transform(self.workers, cpus.begin(), &WorkerInfo::cpu);
            return cpus;
          },
          kGuarded);
}

void bind_counters(nb::module_& module) {
  nb::class_<Counters>(module, "Counters")
      .def_ro("calls", &Counters::calls)
      .def_ro("tokens", &Counters::tokens)
      .def_ro("bytes_read", &Counters::bytes_read)
      .def_ro("queued_ns", &Counters::queued_ns)
      .def_ro("computing_ns", &Counters::computing_ns)
      .def_ro("sleeps", &Counters::sleeps)
      .def_ro("wake_ups", &Counters::wake_ups)
      .def("__repr__", [](const Counters& self) {
        return fmt::format(
            "Counters(calls={}, tokens={}, bytes_read={}, queued_ns={}, computing_ns={}, sleeps={}, wake_ups={})",
            self.calls, self.tokens, self.bytes_read, self.queued_ns, self.computing_ns, self.sleeps, self.wake_ups);
      });
}

}  // namespace

PyBackend::PyBackend(BackendOptions options, bool shares) : shares_cores(shares) {
  options.log = [this](std::string_view warning) {
    const std::lock_guard lock(warnings_mutex);
    warnings.emplace_back(warning);
  };
  options.while_waiting = WithoutGil::check_signals;
  {
    const WithoutGil released;
    backend.emplace(options);
  }
  log_warnings();
}

void PyBackend::log_warnings() {
  std::unique_lock lock(warnings_mutex);
  const std::vector<std::string> taken = std::exchange(warnings, {});
  lock.unlock();
  python::log_warnings(taken);
}

// A warning may quote bytes of a path or a variable that are no UTF-8.
void log_warnings(const std::vector<std::string>& warnings) {
  for (const std::string& warning : warnings) {
    const nb::object text = nb::bytes(warning.data(), warning.size()).attr("decode")("utf-8", "backslashreplace");
    nb::module_::import_("logging").attr("getLogger")("hostmoe").attr("warning")(text);
  }
}

void bind_backend(nb::module_& module) {
  bind_info(module);
  bind_counters(module);
  nb::class_<PyBackend>(module, "Backend")
      .def("__init__", make_backend, kGuarded, nb::kw_only(), "threads"_a = 0, "cpus"_a = nb::tuple(),
           "nodes"_a = nb::tuple(), "rank"_a = 0, "ranks"_a = 1, "pin"_a = true, "share_cores"_a = false,
           "spin_us"_a = nb::none(), "isa"_a = "", "handoff"_a = "automatic",
           "staging_tokens"_a = BackendOptions{}.staging_tokens, "workspace_limit"_a = BackendOptions{}.workspace_limit,
           "huge_pages"_a = true, "graphs_share_staging"_a = false)
      .def("_load", load, kGuarded, "experts"_a, "precise"_a.none(), "kernels"_a.none(), "layout"_a.none(),
           "quantize_bits"_a.none(), "expert_map"_a, "left_out"_a, "check_memory"_a, "progress"_a)
      .def(
          "info", [](const PyBackend& self) { return self.backend->info(); }, kGuarded)
      .def("check_streams", [](const PyBackend& self) { self.backend->check_streams(); })
      .def(
          "counters", [](const PyBackend& self) { return self.backend->counters(); }, kGuarded)
      .def("start_trace", [](PyBackend& self) { self.backend->start_trace(); })
      .def("stop_trace",
           [](PyBackend& self) {
             const WithoutGil released;
             return self.backend->stop_trace();
           })
      .def(
          "shut_down",
          [](PyBackend& self, bool cancel) {
            const WithoutGil released;
            cancel ? self.backend->cancel_and_shut_down() : self.backend->shut_down();
          },
          nb::kw_only(), "cancel"_a = false);
}

}  // namespace hostmoe::python
