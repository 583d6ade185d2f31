// A tensor of experts' weights.
#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "hostmoe/hostmoe.hpp"
#include "integrations/llama/ggml.hpp"
#include "integrations/llama/workers.hpp"

namespace hostmoe::llama {

class Weights {
 public:
  // Whether the tensor holds routed experts, or a LoRA for them, in a type that hostmoe runs.
  static bool can_pack(const ggml_tensor& tensor);

  // In our buffers, its bytes are either packed or at the tensor's own address, never both. In ggml's they stay there,
  // and are computed in place unless the user has asked for a copy.
  enum class Owner { hostmoe, ggml };

  Weights(const ggml_tensor& tensor, Owner owner);

  // 2 for a tensor with gate's rows and then up's, and otherwise 1.
  [[nodiscard]] int projection_count() const { return projection_count_; }

  // Packs what has not been packed yet. Call it before the next four.
  void prepare();

  [[nodiscard]] const Matrices& matrices(int index) const { return projections_[index]; }
  [[nodiscard]] bool is_in_place() const { return is_in_place_; }
  [[nodiscard]] const std::shared_ptr<Workers>& workers() const { return workers_; }

  // The bytes at the tensor's own address, which only ggml's buffers keep.
  [[nodiscard]] Projection plain_rows(int index) const { return rows_in(plain_, index); }

  // For our buffers, in ggml's layout.
  void write(std::size_t offset, std::span<const std::byte> bytes);
  void read(std::size_t offset, std::span<std::byte> bytes);

  // Forgets the packed bytes, since the tensor's own are about to be overwritten.
  void reset();

 private:
  [[nodiscard]] Projection rows_in(std::span<const std::byte> bytes, int index) const;
  void pack(std::span<const std::byte> bytes);
  void pack_as(Layout layout, std::span<const std::byte> bytes);
  void unpack(std::size_t offset, std::span<std::byte> bytes) const;
  [[nodiscard]] bool is_quantized() const { return projections_.front().projection().format != format_; }
  [[nodiscard]] std::size_t matrix_bytes() const { return plain_.size() / count_ / projection_count_; }

  std::string name_;
  Owner owner_;
  Format format_;
  int projection_count_;
  int count_;
  int outputs_;  // of one projection
  int inputs_;
  bool may_be_quantized_;  // Matrices need rows of whole blocks for that, and a LoRA is too small to gain from it.
  std::span<std::byte> plain_;
  std::mutex mutex_;  // contexts on several threads may share a model
  std::shared_ptr<Workers> workers_;
  std::vector<Matrices> projections_;
  bool is_in_place_ = false;
};

}  // namespace hostmoe::llama
