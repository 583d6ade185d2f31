#include "c_api/structs.hpp"

#include <algorithm>
#include <climits>
#include <cstddef>
#include <cstring>
#include <span>
#include <vector>

#include "base/errors.hpp"
#include "base/limits.hpp"

namespace hostmoe::c_api {
namespace {

// Where each struct ended when it was first released. No program has a shorter one.
#define HOSTMOE_FIRST_SIZE(Struct, last_field) \
  constexpr std::size_t first_size(const Struct*) { return offsetof(Struct, last_field) + sizeof(Struct::last_field); }
// NOLINTBEGIN(bugprone-sizeof-expression): the size of a pointer is what is meant
HOSTMOE_FIRST_SIZE(hostmoe_backend_options, log_context)
HOSTMOE_FIRST_SIZE(hostmoe_projection, bias_count)
HOSTMOE_FIRST_SIZE(hostmoe_activation, alpha)
HOSTMOE_FIRST_SIZE(hostmoe_router, score_bias)
HOSTMOE_FIRST_SIZE(hostmoe_experts, activation)
HOSTMOE_FIRST_SIZE(hostmoe_layer_options, progress_context)
HOSTMOE_FIRST_SIZE(hostmoe_batch, skipped_experts)
HOSTMOE_FIRST_SIZE(hostmoe_counters, wake_ups)
HOSTMOE_FIRST_SIZE(hostmoe_matrix_copy, zero_points_bytes)
// NOLINTEND(bugprone-sizeof-expression)
#undef HOSTMOE_FIRST_SIZE

// Copies a struct of any release into one of this release. The fields that an older program lacks become zero, which is
// their default. A newer program's struct is taken unless it sets a field that we would have to ignore.
template <class Struct>
Struct sized(const Struct* given, const char* name) {
  constexpr std::size_t kImplausible = 4096;
  std::size_t size = 0;
  std::memcpy(&size, required(given, name), sizeof size);
  if (size < first_size(given) || size > kImplausible)
    throw invalid_argument("{}: its size is {}; set it to the struct's sizeof", name, size);
  const std::size_t known = std::min(size, sizeof(Struct));
  const std::span unknown = std::span(reinterpret_cast<const std::byte*>(given), size).subspan(known);
  if (std::ranges::count(unknown, std::byte{}) != std::ssize(unknown))
    throw unsupported("{}: it sets a field that hostmoe " HOSTMOE_VERSION " does not have", name);
  Struct copy{};
  std::memcpy(&copy, given, known);
  return copy;
}

std::vector<int> list(const std::int32_t* first, std::size_t count, const char* name) {
  const std::span values = array(first, count, name);
  return {values.begin(), values.end()};
}

// The C constants count through `choices`, whatever the values of the C++ enumerators.
template <class Choice, std::size_t Count>
Choice choose(std::int64_t constant, const char* name, const Choice (&choices)[Count]) {
  if (constant < 0 || constant >= std::ssize(choices))
    throw invalid_argument("{} is {}, which is none of its constants", name, constant);
  return choices[constant];
}

DType type(std::int64_t constant, const char* name, DType usual = DType::f32) {
  return choose(constant, name, {usual, DType::f32, DType::bf16, DType::f16, DType::i32, DType::i64});
}

Projection read_projection(const hostmoe_projection* given, const char* name) {
  const hostmoe_projection projection = sized(given, name);
  const std::optional<Format> format = find_format(required(projection.format, "a projection's format"));
  if (!format) throw invalid_argument("{}: there is no format '{}'", name, projection.format);
  return {.format = *format,
          .data = array(static_cast<const std::byte*>(projection.data), projection.data_bytes, "a projection's data"),
          .expert_stride = projection.expert_stride,
          .scales = array(projection.scales, projection.scale_count, "scales"),
          .bias = array(projection.bias, projection.bias_count, "bias"),
          .row_stride = projection.row_stride};
}

Router read_router(const hostmoe_router* given) {
  if (given == nullptr) return {};
  const hostmoe_router from = sized(given, "router");
  check_range("the router's count", from.count, 1, kMaxExperts);
  return {static_cast<int>(from.count),
          read_projection(from.weights, "the router's weights"),
          {from.score_bias, from.score_bias != nullptr ? static_cast<std::size_t>(from.count) : 0}};
}

}  // namespace

BackendOptions read(const hostmoe_backend_options* given) {
  if (given == nullptr) return {};
  const hostmoe_backend_options from = sized(given, "options");
  BackendOptions options{.threads = from.threads,
                         .cpus = list(from.cpus, from.cpu_count, "cpus"),
                         .nodes = list(from.nodes, from.node_count, "nodes"),
                         .rank = from.rank,
                         .ranks = from.ranks != 0 ? from.ranks : 1,
                         .pin = from.unpinned == 0,
                         .isa = from.isa != nullptr ? from.isa : "",
                         .handoff = choose(from.handoff, "handoff",
                                           {Handoff::automatic, Handoff::memory_operations, Handoff::host_functions})};
  options.workspace_limit = from.workspace_limit;
  if (from.layout_budget != 0) options.layout_budget = from.layout_budget;
  options.look_ahead = choose<std::optional<bool>>(from.look_ahead, "look_ahead", {std::nullopt, true, false});
  options.huge_pages = from.no_huge_pages == 0;
  options.graphs_share_staging = from.graphs_share_staging != 0;
  if (const std::int32_t spin = from.spin_microseconds; spin != 0) {
    options.spin_budget = std::chrono::microseconds(spin == HOSTMOE_NEVER_SPIN ? 0 : spin);
  }
  if (from.log != nullptr) {
    options.log = [log = from.log, context = from.log_context](std::string_view warning) {
      log(context, std::string(warning).c_str());
    };
  }
  return options;
}

LayerOptions read(const hostmoe_layer_options* given) {
  if (given == nullptr) return {};
  const hostmoe_layer_options from = sized(given, "options");
  LayerOptions options{
      .precise = from.precise != 0,
      .kernels = choose(from.kernels, "kernels", {Kernels::automatic, Kernels::builtin, Kernels::onednn}),
      .layout = choose(from.layout, "layout", {Layout::automatic, Layout::in_place, Layout::widened, Layout::packed}),
      .quantize_bits = from.quantize_bits,
      .expert_map = list(from.expert_map, from.expert_map_count, "expert_map"),
      .left_out = list(from.left_out, from.left_out_count, "left_out"),
      .check_memory = from.no_memory_check == 0,
      .model_layers = static_cast<int>(std::clamp<std::int64_t>(from.model_layers, -1, INT_MAX))};
  if (from.progress != nullptr) {
    options.progress = [progress = from.progress, context = from.progress_context](int done, int total) {
      if (progress(context, done, total) != 0)
        throw Error(ErrorKind::cancelled, "the progress callback cancelled the load");
    };
  }
  return options;
}

std::optional<Activation> read(const hostmoe_activation* given) {
  if (given == nullptr) return std::nullopt;
  const hostmoe_activation from = sized(given, "activation");
  Activation activation{choose(from.kind, "the activation's kind", detail::kActivations).kind, from.limit};
  if (from.alpha != 0) activation.alpha = from.alpha;
  return activation;
}

Experts read(const hostmoe_experts* given) {
  const hostmoe_experts from = sized(given, "experts");
  const Activation activation = read(from.activation).value_or(Activation{});
  return {.count = from.count,
          .hidden_size = from.hidden_size,
          .intermediate_size = from.intermediate_size,
          .gate = from.gate != nullptr || activation.gated() ? read_projection(from.gate, "gate") : Projection{},
          .up = read_projection(from.up, "up"),
          .down = read_projection(from.down, "down"),
          .activation = activation,
          .router_weight_on_input = from.router_weight_on_input != 0,
          .router = read_router(from.router)};
}

Batch read(const hostmoe_batch* given, StreamCallOptions* stream_options) {
  const hostmoe_batch from = sized(given, "batch");
  if (stream_options != nullptr) {
    stream_options->deferred_experts = from.deferred_experts;
  } else if (from.deferred_experts != 0) {
    throw invalid_argument("only a call on a CUDA stream can defer experts");
  }
  return {.tokens = from.tokens,
          .top_k = from.top_k,
          .hidden_states = {from.hidden_states, type(from.hidden_states_type, "hidden_states_type")},
          .expert_ids = {from.expert_ids, type(from.expert_ids_type, "expert_ids_type", DType::i32)},
          .router_weights = {from.router_weights, type(from.router_weights_type, "router_weights_type")},
          .output = {from.output, type(from.output_type, "output_type")},
          .skipped_experts = from.skipped_experts,
          .adds_to_output = from.adds_to_output != 0,
          .background = from.background != 0};
}

// The program's structs may be larger than ours, so each is found by the size of the one before.
std::vector<MatrixCopy> read(const hostmoe_matrix_copy* given, std::size_t count) {
  const auto bytes = [](void* data, std::size_t size) {
    return std::span(static_cast<std::byte*>(data), data != nullptr ? size : 0);
  };
  std::vector<MatrixCopy> copies;
  while (copies.size() < count) {
    const hostmoe_matrix_copy from = sized(given, "a copy");
    given = reinterpret_cast<const hostmoe_matrix_copy*>(reinterpret_cast<const std::byte*>(given) + from.size);
    copies.push_back({.expert = from.expert,
                      .matrix = choose(from.matrix, "matrix", {MatrixKind::gate, MatrixKind::up, MatrixKind::down}),
                      .codes = bytes(from.codes, from.codes_bytes),
                      .scales = bytes(from.scales, from.scales_bytes),
                      .zero_points = bytes(from.zero_points, from.zero_points_bytes),
                      .shard = from.shard,
                      .shards = from.shards != 0 ? from.shards : 1});
    if (from.scale_type != 0) copies.back().scale_type = type(from.scale_type, "scale_type");
  }
  return copies;
}

void write(const Counters& counters, hostmoe_counters* given) {
  const hostmoe_counters all{sized(given, "counters").size,
                             counters.calls,
                             counters.tokens,
                             counters.bytes_read,
                             counters.queued_ns,
                             counters.computing_ns,
                             counters.sleeps,
                             counters.wake_ups,
                             counters.look_ahead_calls,
                             counters.look_ahead_guesses,
                             counters.look_ahead_hits,
                             counters.look_ahead_bytes,
                             counters.look_ahead_pauses};
  std::memcpy(given, &all, std::min(all.size, sizeof all));
}

}  // namespace hostmoe::c_api
