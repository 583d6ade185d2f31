// Finds a layer's router. It serves only for guesses, so one that is missing or in an unknown form is left out, and is
// never an error.
#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "checkpoint/layer_storage.hpp"

namespace hostmoe::checkpoint {

enum class RouterPart { weights, bias, score_bias };

// A tensor whose name says that it may be such a part. Nothing else about it has been checked.
struct RouterTensor {
  RouterPart part;
  std::string type;                 // This is a format's name, in either case.
  std::vector<std::int64_t> shape;  // The slowest dimension comes first.
  ModelFile file;
  std::uint64_t offset;
};

// `role` is what follows the layer's number in a tensor's name, in either container.
std::optional<RouterPart> router_part_of(std::string_view role);

// Takes the first tensor for each part that fits these experts. It reads none of the weights.
Router describe_router(std::span<const RouterTensor> tensors, const Experts& experts, int layer);

}  // namespace hostmoe::checkpoint
