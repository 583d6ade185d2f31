// Reads one layer's expert tensors, checked against their files, and remembers which have been asked for.
#pragma once

#include <deque>
#include <set>
#include <string_view>

#include "checkpoint/gguf_experts.hpp"

namespace hostmoe::checkpoint {

struct ExpertTensorName {
  int layer;
  std::string_view role;
};

// Splits "blk.<layer>.<role>", if the role has to do with routed experts.
std::optional<ExpertTensorName> parse_expert_name(const std::string& name);

// A [count, rows, columns] tensor.
struct Stack {
  std::string name;
  int count = 0;
  int rows = 0;
  int columns = 0;
  Projection projection;
};

class LayerTensors {
 public:
  LayerTensors(const GgufHeader& header, std::vector<MappedPart> parts, int layer);

  [[nodiscard]] bool has(std::string_view role) const { return header_.tensors.contains(name_of(role)); }

  Stack stack(std::string_view role);

  // An F32 tensor of [count, width], copied so that it is aligned. Empty if there is none.
  std::vector<float> floats(std::string_view role, int count, int width);

  // For a tensor that has no part in the result.
  void skip(std::string_view role) { used_.insert(name_of(role)); }

  void refuse_unused() const;

  // Keeps the values for as long as owner() lives, like the stacks' bytes.
  std::span<const float> keep(std::vector<float> values) { return storage_->floats.emplace_back(std::move(values)); }
  [[nodiscard]] std::shared_ptr<const void> owner() const { return storage_; }

 private:
  struct Storage {
    std::vector<MappedPart> parts;
    std::deque<std::vector<float>> floats;
  };

  [[nodiscard]] std::string name_of(std::string_view role) const;
  [[nodiscard]] std::span<const std::byte> bytes_of(const GgufTensor& tensor, std::uint64_t rows,
                                                    std::uint64_t row_size) const;
  template <class Read>
  auto read(std::string_view role, Read read_tensor);

  const GgufHeader& header_;
  int layer_;
  std::shared_ptr<Storage> storage_;
  std::set<std::string> used_;
};

}  // namespace hostmoe::checkpoint
