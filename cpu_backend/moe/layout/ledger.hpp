// Counts the weights that the process's layers hold, so that a load knows how much of its model is still to come. All
// backends share it, as they share the memory.
#pragma once

#include <map>
#include <memory>

#include "hostmoe/weights.hpp"

namespace hostmoe::moe {

// The amounts are bytes.
struct Holdings {
  std::map<Format, double> loaded{};  // These have their source's size, whatever their layout.
  double in_place = 0;
  double copied = 0;
  double extra = 0;     // Widening has added so much, or will once all experts that were left out have come.
  double promised = 0;  // So much of `extra` is for those experts, and still counts as free memory.
};

// The holdings count while the result lives. A program may open its checkpoint anew for each layer, so models are told
// apart only by how many layers they have.
std::shared_ptr<const void> enter_in_ledger(int model_layers, Holdings holdings);

// `loaded` is of the model with so many layers that is not yet whole, and the rest is of all models.
Holdings read_ledger(int model_layers);

}  // namespace hostmoe::moe
