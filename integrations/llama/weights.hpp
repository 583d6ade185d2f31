// A tensor of experts' weights. Its bytes are either packed or at the tensor's own address, never both.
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

  explicit Weights(const ggml_tensor& tensor);

  // 2 for a tensor with gate's rows and then up's, and otherwise 1.
  [[nodiscard]] int projection_count() const { return projection_count_; }

  // Packs what has been written in pieces, if anything has.
  [[nodiscard]] const Matrices& matrices(int index);

  // Once a projection has been asked for.
  [[nodiscard]] Backend& backend() const { return workers_->backend; }

  // In ggml's layout.
  void write(std::size_t offset, std::span<const std::byte> bytes);
  void read(std::size_t offset, std::span<std::byte> bytes);

  // Forgets the packed bytes, since the tensor's own are about to be overwritten.
  void reset();

 private:
  void pack(std::span<const std::byte> bytes);
  void unpack(std::size_t offset, std::span<std::byte> bytes) const;
  [[nodiscard]] std::size_t matrix_bytes() const { return plain_.size() / count_ / projection_count_; }

  std::string name_;
  Format format_;
  int projection_count_;
  int count_;
  int outputs_;  // of one projection
  int inputs_;
  std::span<std::byte> plain_;
  std::mutex mutex_;  // contexts on several threads may share a model
  std::shared_ptr<Workers> workers_;
  std::vector<Matrices> projections_;
};

}  // namespace hostmoe::llama
