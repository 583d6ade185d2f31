// The checked arrays of one call, which live as long as it does.
#pragma once

#include <vector>

#include "hostmoe/layer.hpp"
#include "python/binding/array.hpp"

namespace hostmoe::python {

struct CallArguments {
  nb::handle hidden_states;
  nb::handle expert_ids;
  nb::handle router_weights;
  nb::handle output;           // or None, for a new one
  nb::handle skipped_experts;  // or None
  bool adds_to_output = false;
  bool background = false;
};

struct Call {
  Call(const Layer& layer, const CallArguments& arguments, Reader reader, void* stream = nullptr);

  [[nodiscard]] std::vector<Array> arrays() const {
    return {hidden_states, expert_ids, router_weights, output, skipped_experts};
  }

  Array hidden_states;
  Array expert_ids;
  Array router_weights;
  Array output;
  Array skipped_experts;
  nb::object result;  // the output's own object
  Batch batch;
};

}  // namespace hostmoe::python
