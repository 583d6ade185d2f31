// Reads one layer's expert tensors, checked against their files, and remembers which have been asked for.
#pragma once

#include <set>
#include <string_view>

#include "checkpoint/gguf/parts.hpp"
#include "checkpoint/stored_matrix.hpp"

namespace hostmoe::checkpoint {

// The format that a type id stands for, if hostmoe has it.
std::optional<Format> format_of_type(std::uint32_t type);

// It is a float, because a damaged file's shape could overflow an integer.
double weights_in(const GgufTensor& tensor);

// A type that hostmoe does not have, as for a table of integers, counts four bytes an element.
double bytes_in(const GgufTensor& tensor);

struct GgufName {
  int layer;
  std::string_view role;
};

// Gives nothing unless the name is "blk.<layer>.<role>".
std::optional<GgufName> parse_gguf_name(const std::string& name);

// That layer, if the role has to do with routed experts.
std::optional<int> gguf_expert_layer(const std::string& name);

// One projection of all experts.
struct Stack {
  std::string name;
  std::vector<StoredMatrix> matrices;
};

class GgufTensors {
 public:
  GgufTensors(const GgufParts& parts, int layer, LayerStorage& storage)
      : parts_(parts), layer_(layer), storage_(storage) {}

  // `kind` is "gate", "up", "down" or "gate_up".
  [[nodiscard]] bool has_stack(std::string_view kind) const;

  // With its scales and biases.
  Stack stack(std::string_view kind);

  // Ollama keeps Gemma 4's scale for each expert with the router, where llama.cpp makes it down's. It returns whether
  // the layer has those.
  bool apply_router_scales(Stack& down);

  void refuse_unused() const;

 private:
  [[nodiscard]] std::string name_of(std::string_view kind, std::string_view suffix) const;
  [[nodiscard]] std::string old_name_of(std::string_view kind, std::size_t expert) const;
  [[nodiscard]] bool has(const std::string& name) const { return parts_.header.tensors.contains(name); }
  template <class Read>
  void read(const std::string& name, Read read_tensor);
  void add_matrices(const std::string& name, int expert, std::vector<StoredMatrix>& matrices);
  void add_floats(const std::string& name, int width, std::vector<StoredMatrix>& matrices,
                  std::vector<float> StoredMatrix::*member);

  const GgufParts& parts_;
  int layer_;
  LayerStorage& storage_;
  std::set<std::string> used_;
};

}  // namespace hostmoe::checkpoint
