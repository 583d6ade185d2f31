// Puts together what a caller and a checkpoint say of the activation.
#pragma once

#include <string>

#include "checkpoint/model.hpp"

namespace hostmoe::checkpoint {

struct ChosenActivation {
  Activation activation;
  std::string warning{};  // This is empty unless the file speaks against it.
};

// Constants that are left at their defaults come from the file. Throws Error if something that the file asks for would
// be lost.
ChosenActivation complete_activation(Activation stated, const Model& model, int layer);

}  // namespace hostmoe::checkpoint
