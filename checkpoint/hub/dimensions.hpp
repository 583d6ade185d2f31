// What a folder's settings say of the whole model's sizes. Before its weights are there, nothing else is known.
#pragma once

#include <optional>
#include <vector>

#include "checkpoint/hub/files.hpp"
#include "kernels/planes/encodings.hpp"

namespace hostmoe::checkpoint {

// How the settings say that the experts' weights are stored: in a plain format, or as codes with scales.
struct StatedEncoding {
  Format format = Format::bf16;
  std::optional<kernels::Scheme> scheme{};
};

struct Dimensions {
  int layers = 0;
  std::vector<int> expert_layers{};
  int intermediate_size = 0;  // This is an expert's.
  bool has_draft_layers = false;
  ContextCost context{};
  std::optional<int> longest_context{};
  bool ties_embedding = false;  // The output's matrix is the embedding's.

  // These are counts of numbers. The first is an estimate, since every family has parts of its own.
  double backbone_weights = 0;
  double embedding_weights = 0;

  double float_bytes = 2;  // Each weight that is not quantized takes so many.
};

// Both throw Error for a malformed setting. The second also does for a method that is not read.
Dimensions read_dimensions(const HubFiles& files);
StatedEncoding read_stated_encoding(const HubFiles& files);

}  // namespace hostmoe::checkpoint
