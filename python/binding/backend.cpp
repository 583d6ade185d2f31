// Backend and its loads.
#include <fmt/ranges.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <utility>

#include "base/errors.hpp"
#include "cpu_backend/moe/engine.hpp"
#include "cpu_backend/moe/layout/decision.hpp"
#include "cpu_backend/moe/validate.hpp"
#include "integrations/team_call.hpp"
#include "python/binding/binding.hpp"
#include "python/binding/gil.hpp"
#include "settings/table.hpp"

namespace hostmoe::python {
namespace {

using namespace nb::literals;

using HandoffName = Hinted<std::string_view, const_name("_Handoff")>;

std::string describe_workers(const BackendInfo& info) {
  return fmt::format("workers={}, isa='{}', pinned={}", info.workers.size(), info.isa, info.pinned ? "True" : "False");
}

void make_backend(PyBackend* self, int threads, std::vector<int> cpus, std::vector<int> nodes, int rank, int ranks,
                  bool pin, bool share_cores, std::optional<int> spin_us, std::string isa, HandoffName handoff,
                  int staging_tokens, std::size_t workspace_limit, bool huge_pages, bool graphs_share_staging,
                  std::optional<std::size_t> layout_budget, std::optional<bool> look_ahead) {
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
                         .graphs_share_staging = graphs_share_staging,
                         .layout_budget = layout_budget,
                         .look_ahead = look_ahead};
  if (spin_us) options.spin_budget = std::chrono::microseconds(*spin_us);
  const bool is_placed = !options.cpus.empty() || !options.nodes.empty() || integrations::has_user_placed_workers();
  new (self) PyBackend(std::move(options), share_cores);
  self->backend->share_cores(share_cores);
  const BackendInfo info = self->backend->info();
  self->description = describe_workers(info);
  if (!is_placed) self->replaceable_workers = static_cast<int>(info.workers.size());
}

// How many workers a backend would get by default. It starts none.
std::size_t count_workers(std::vector<int> nodes, int rank, int ranks) {
  const BackendOptions options{.nodes = std::move(nodes), .rank = rank, .ranks = ranks};
  return moe::placement_for(topology::Topology(options.topology), settings::fill_in(options)).seats.size();
}

// None leaves an option to the environment.
LayerOptions options_of(std::optional<bool> precise, std::optional<std::string_view> kernels,
                        std::optional<std::string_view> layout, std::optional<int> quantize_bits) {
  return {.precise = precise.value_or(false),
          .kernels = kernels ? choice<Kernels>("kernels", *kernels, settings::kKernels) : LayerOptions{}.kernels,
          .layout = layout ? choice<Layout>("layout", *layout, settings::kLayouts) : LayerOptions{}.layout,
          .quantize_bits = quantize_bits.value_or(0),
          .from_environment = {!precise.has_value(), !kernels, !layout, !quantize_bits.has_value()}};
}

// The options that a load really goes by, named as their variables are.
std::string describe_options(const LayerOptions& given, const Experts& experts) {
  const LayerOptions options = settings::fill_in(given, moe::obstacles_of(experts)).options;
  return fmt::format("layout={} quantize={} precise={:d} kernels={}", settings::name_of(options.layout),
                     options.quantize_bits, options.precise, settings::name_of(options.kernels));
}

// The memory without which a load would fail, for each of its experts.
std::size_t needed_expert_bytes(const PyExperts& given, std::optional<std::string_view> layout,
                                std::optional<int> quantize_bits) {
  const Experts& experts = given.experts;
  const LayerOptions options =
      settings::fill_in(options_of({}, {}, layout, quantize_bits), moe::obstacles_of(experts)).options;
  naming_errors(experts.name, [&] { moe::validate(experts, options); });
  const std::vector<moe::GivenProjection> projections = moe::projections_of(experts);
  return moe::can_do_without_copy(projections, options) ? 0 : moe::packed_expert_bytes(projections, options);
}

Hinted<nb::object, const_name("Layer")> load(PyBackend& self, const PyExperts& experts, std::optional<bool> precise,
                                             std::optional<std::string_view> kernels,
                                             std::optional<std::string_view> layout, std::optional<int> quantize_bits,
                                             std::vector<int> expert_map, std::vector<int> left_out, bool check_memory,
                                             int model_layers, nb::handle progress) {
  LayerOptions options = options_of(precise, kernels, layout, quantize_bits);
  options.expert_map = std::move(expert_map);
  options.left_out = std::move(left_out);
  options.check_memory = check_memory;
  options.model_layers = model_layers;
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
  // Unasked, only a checkpoint's experts stay in place, and the layer itself holds on to those.
  nb::object source = options.layout == Layout::in_place ? nb::find(experts) : nb::object();
  std::string description = fmt::format("{}, layout='{}'", describe_sizes(experts.experts, layer.expert_count()),
                                        settings::name_of(layer.layout()));
  return {wrap_layer(self, std::move(layer), std::move(source), describe_options(options, experts.experts),
                     std::move(description))};
}

void bind_info(nb::module_& module) {
  final_class<BackendInfo>(module, "BackendInfo", "Where a backend's workers are, and why.")
      .def("__repr__", repr_with<BackendInfo>(describe_workers))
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
          kGuarded, "Each worker's.");
}

constexpr std::pair<const char*, std::uint64_t Counters::*> kCounters[] = {
    {"calls", &Counters::calls},
    {"tokens", &Counters::tokens},
    {"bytes_read", &Counters::bytes_read},
    {"queued_ns", &Counters::queued_ns},
    {"computing_ns", &Counters::computing_ns},
    {"sleeps", &Counters::sleeps},
    {"wake_ups", &Counters::wake_ups},
    {"look_ahead_calls", &Counters::look_ahead_calls},
    {"look_ahead_guesses", &Counters::look_ahead_guesses},
    {"look_ahead_hits", &Counters::look_ahead_hits},
    {"look_ahead_bytes", &Counters::look_ahead_bytes},
    {"look_ahead_pauses", &Counters::look_ahead_pauses},
};

void bind_counters(nb::module_& module) {
  auto bound =
      final_class<Counters>(module, "Counters", "What a layer or a backend has done so far, as in the C++ Counters.");
  for (const auto& [name, member] : kCounters) bound.def_ro(name, member);
  bound.def("__repr__", repr_with<Counters>([](const Counters& self) {
              std::vector<std::string> values;
              for (const auto& [name, member] : kCounters) values.push_back(fmt::format("{}={}", name, self.*member));
              return fmt::to_string(fmt::join(values, ", "));
            }));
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

// A model whose calls all come on streams has its other layers on the GPU, so PyTorch needs none of the workers' cores.
// They can then spin between layers, and read ahead.
void PyBackend::note_call(bool is_on_stream) {
  constexpr std::chrono::milliseconds kHostCallsExpectedFor{200};  // This is longer than a token takes.
  if (!shares_cores) return;
  const auto now = std::chrono::steady_clock::now();
  if (!is_on_stream) host_calls_expected_until = now + kHostCallsExpectedFor;
  backend->share_cores(now < host_calls_expected_until);
}

void PyBackend::log_warnings() {
  std::unique_lock lock(warnings_mutex);
  const std::vector<std::string> taken = std::exchange(warnings, {});
  lock.unlock();
  python::log_warnings(taken);
}

void log_warnings(const std::vector<std::string>& warnings) {
  for (const std::string& warning : warnings) {
    nb::module_::import_("logging").attr("getLogger")("hostmoe").attr("warning")(decoded(warning));
  }
}

void bind_backend(nb::module_& module) {
  bind_info(module);
  bind_counters(module);
  declare_literal(module, "_Handoff", settings::kHandoffs);
  module.def("_needed_expert_bytes", needed_expert_bytes, kGuarded, "experts"_a, "layout"_a.none(),
             "quantize_bits"_a.none());
  module.def("_count_workers", count_workers, kGuarded, "nodes"_a, "rank"_a, "ranks"_a);
  nb::class_<PyBackend>(module, "Backend", "The part of hostmoe.Backend that is written in C++.")
      .def("__init__", make_backend, kGuarded, nb::kw_only(), "threads"_a = 0, "cpus"_a = nb::tuple(),
           "nodes"_a = nb::tuple(), "rank"_a = 0, "ranks"_a = 1, "pin"_a = true, "share_cores"_a = false,
           "spin_us"_a = nb::none(), "isa"_a = "", "handoff"_a = "automatic",
           "staging_tokens"_a = BackendOptions{}.staging_tokens, "workspace_limit"_a = BackendOptions{}.workspace_limit,
           "huge_pages"_a = true, "graphs_share_staging"_a = false, "layout_budget"_a = nb::none(),
           "look_ahead"_a = nb::none(),
           "The options are those of the C++ BackendOptions.\n\n"
           "`share_cores` is for a model whose other layers PyTorch runs on the same cores:\n"
           "its OpenMP threads then compute Layer.forward themselves. If they are under three quarters of the\n"
           "workers, or you have chosen the workers, they sleep during the call instead, and ours soon after.\n"
           "While all calls come on CUDA streams, ours keep their cores.")
      .def("__repr__", repr_with<PyBackend>([](const PyBackend& self) {
             return self.description + (self.is_shut_down ? ", shut down" : "");
           }))
      .def("_load", load, kGuarded, "experts"_a, "precise"_a.none(), "kernels"_a.none(), "layout"_a.none(),
           "quantize_bits"_a.none(), "expert_map"_a, "left_out"_a, "check_memory"_a, "model_layers"_a, "progress"_a)
      .def(
          "info", [](const PyBackend& self) { return self.backend->info(); }, kGuarded)
      .def(
          "check_streams", [](const PyBackend& self) { self.backend->check_streams(); },
          "Raises the error of a call that failed on a CUDA stream, if nothing has reported it yet.")
      .def(
          "counters", [](const PyBackend& self) { return self.backend->counters(); }, kGuarded,
          "The sums over all its layers, past and present, and what the workers have done.")
      .def(
          "start_trace", [](PyBackend& self) { self.backend->start_trace(); },
          "Records when each call, phase and tile runs, up to a million of them.")
      .def(
          "stop_trace",
          [](PyBackend& self) {
            const WithoutGil released;
            return self.backend->stop_trace();
          },
          "Returns the calls, phases and tiles since the start, as JSON that Perfetto opens.")
      .def(
          "shut_down",
          [](PyBackend& self, bool cancel) {
            self.is_shut_down = true;
            const WithoutGil released;
            cancel ? self.backend->cancel_and_shut_down() : self.backend->shut_down();
          },
          nb::kw_only(), "cancel"_a = false,
          "Finishes the calls already submitted, or cancels them, and stops the workers.");
}

}  // namespace hostmoe::python
