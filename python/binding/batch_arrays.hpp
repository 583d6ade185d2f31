// Turns the arguments of forward, submit and enqueue into a Batch. It checks them, makes an output if none is given,
// and holds the arrays that the Batch points into.
#pragma once

#include <vector>

#include "hostmoe/layer.hpp"
#include "python/binding/array.hpp"

namespace hostmoe::python {

struct BatchArguments {
  nb::handle hidden_states;
  nb::handle expert_ids;
  nb::handle router_weights;
  nb::handle output;           // or None, for a new one
  nb::handle skipped_experts;  // or None
  bool adds_to_output = false;
  bool background = false;
};

struct BatchArrays {
  BatchArrays(const Layer& layer, const BatchArguments& arguments, Reader reader, void* stream = nullptr);

  [[nodiscard]] std::vector<Array> arrays() const {
    return {hidden_states, expert_ids, router_weights, output, skipped_experts};
  }

  Array hidden_states;
  Array expert_ids;
  Array router_weights;
  Array output;
  Array skipped_experts;
  nb::object result;  // This is the Python object behind `output`, which the caller gets back.
  Batch batch;
};

}  // namespace hostmoe::python
