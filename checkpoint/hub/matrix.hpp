// Tells how one expert's matrix is encoded, from its tensors' names, types and shapes.
#pragma once

#include "checkpoint/hub/tensors.hpp"
#include "checkpoint/stored_matrix.hpp"

namespace hostmoe::checkpoint {

ExpertTensor codes_of(HubTensors& tensors, Kind kind, int expert);

// `transposed` says that the tensors are [inputs, outputs]. Throws Error, naming the tensor, for what it cannot read.
StoredMatrix read_matrix(HubTensors& tensors, Kind kind, int expert, bool transposed, const Quantization& quantization);

}  // namespace hostmoe::checkpoint
