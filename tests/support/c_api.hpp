// The C interface's descriptions of what the tests have as C++ ones.
#pragma once

#include <gtest/gtest.h>

#include <array>
#include <memory>
#include <string>

#include "hostmoe/hostmoe.h"
#include "hostmoe/hostmoe.hpp"

namespace hostmoe::test {

// A zeroed struct that knows its size.
template <class Struct>
Struct blank() {
  Struct value{};
  value.size = sizeof(Struct);
  return value;
}

using CBackend = std::unique_ptr<hostmoe_backend, decltype(&hostmoe_backend_destroy)>;
using CLayer = std::unique_ptr<hostmoe_layer, decltype(&hostmoe_layer_destroy)>;

inline CBackend make_c_backend(const hostmoe_backend_options* options = nullptr) {
  hostmoe_backend* backend = nullptr;
  hostmoe_error error{};
  EXPECT_EQ(hostmoe_backend_create(options, &backend, &error), HOSTMOE_OK) << error.message;
  return {backend, hostmoe_backend_destroy};
}

// With plain SwiGLU.
struct CExperts {
  explicit CExperts(const Experts& from) {
    for (std::size_t i = 0; const Projection* source : {&from.gate, &from.up, &from.down}) {
      formats[i] = format_name(source->format);
      projections[i] = {sizeof(hostmoe_projection), formats[i].c_str(),    source->data.data(),   source->data.size(),
                        source->expert_stride,      source->scales.data(), source->scales.size(), source->bias.data(),
                        source->bias.size(),        source->row_stride};
      ++i;
    }
    experts = {sizeof experts,
               from.count,
               from.hidden_size,
               from.intermediate_size,
               from.router_weight_on_input,
               &projections[0],
               &projections[1],
               &projections[2],
               nullptr,
               nullptr};
  }
  CExperts(const CExperts&) = delete;
  CExperts& operator=(const CExperts&) = delete;

  [[nodiscard]] CLayer load(const CBackend& backend, const hostmoe_layer_options* options = nullptr) const {
    hostmoe_layer* layer = nullptr;
    hostmoe_error error{};
    EXPECT_EQ(hostmoe_layer_load(backend.get(), &experts, options, &layer, &error), HOSTMOE_OK) << error.message;
    return {layer, hostmoe_layer_destroy};
  }

  std::array<std::string, 3> formats;
  std::array<hostmoe_projection, 3> projections{};
  hostmoe_experts experts{};
};

// Of the default types.
inline hostmoe_batch c_batch(const Batch& from) {
  auto batch = blank<hostmoe_batch>();
  batch.tokens = from.tokens;
  batch.top_k = from.top_k;
  batch.hidden_states = from.hidden_states.data;
  batch.expert_ids = from.expert_ids.data;
  batch.router_weights = from.router_weights.data;
  batch.output = from.output.data;
  return batch;
}

}  // namespace hostmoe::test
