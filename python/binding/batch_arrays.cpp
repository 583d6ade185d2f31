#include "python/binding/batch_arrays.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <climits>
#include <functional>

namespace hostmoe::python {
namespace {

void require_apart(const Array& output, const Array& input) {
  const auto a = output.bytes();
  const auto b = input.bytes();
  if (a.empty() || b.empty() || !std::less()(a.data(), b.data() + b.size()) ||
      !std::less()(b.data(), a.data() + a.size())) {
    return;
  }
  throw nb::value_error(fmt::format("output overlaps {}", input.name()).c_str());
}

}  // namespace

BatchArrays::BatchArrays(const Layer& layer, const BatchArguments& arguments, Reader reader, void* stream)
    : hidden_states("hidden_states", arguments.hidden_states, reader),
      expert_ids("expert_ids", arguments.expert_ids, reader),
      router_weights("router_weights", arguments.router_weights, reader) {
  hidden_states.require_shape({Array::kAny, layer.hidden_size()});
  batch.tokens = hidden_states.size(0);
  batch.hidden_states = {hidden_states.bytes().data(), hidden_states.float_type()};
  expert_ids.require_shape({batch.tokens, Array::kAny});
  batch.top_k = static_cast<int>(std::min<std::int64_t>(expert_ids.size(1), INT_MAX));
  batch.expert_ids = {expert_ids.bytes().data(), expert_ids.index_type()};
  router_weights.require_shape({batch.tokens, expert_ids.size(1)});
  batch.router_weights = {router_weights.bytes().data(), router_weights.float_type()};

  batch.adds_to_output = arguments.adds_to_output;
  batch.background = arguments.background;
  if (!arguments.output.is_none()) {
    result = nb::borrow(arguments.output);
  } else if (batch.adds_to_output) {
    throw nb::value_error("adds_to_output needs an output");
  } else if (hidden_states.is_on_device() && !hidden_states.is_freed_in_order_of(stream)) {
    result = nb::module_::import_("hostmoe._streams")
                 .attr("empty_like_on")(reinterpret_cast<std::uintptr_t>(stream), arguments.hidden_states);
  } else {
    result = new_matrix_like(arguments.hidden_states, batch.tokens, layer.hidden_size());
  }
  output = Array("output", result, reader, true);
  output.require_shape({batch.tokens, layer.hidden_size()});
  batch.output = {const_cast<std::byte*>(output.bytes().data()), output.float_type()};
  if (batch.output.data != batch.hidden_states.data || batch.output.type != batch.hidden_states.type) {
    require_apart(output, hidden_states);
  }
  require_apart(output, expert_ids);
  require_apart(output, router_weights);

  if (arguments.skipped_experts.is_none()) return;
  skipped_experts = Array("skipped_experts", arguments.skipped_experts, reader);
  skipped_experts.require_shape({layer.expert_count()});
  if (skipped_experts.type() != nb::dtype<bool>() && skipped_experts.type() != nb::dtype<std::uint8_t>()) {
    skipped_experts.refuse_type("bool or uint8");
  }
  require_apart(output, skipped_experts);
  batch.skipped_experts = reinterpret_cast<const std::uint8_t*>(skipped_experts.bytes().data());
}

}  // namespace hostmoe::python
