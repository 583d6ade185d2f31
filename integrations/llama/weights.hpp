// A tensor of experts' weights, which lies in one of ggml's buffers in host memory.
#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "hostmoe/hostmoe.hpp"
#include "integrations/llama/loader.hpp"
#include "integrations/llama/pages.hpp"
#include "integrations/llama/workers.hpp"

namespace hostmoe::llama {

// The weights as hostmoe computes with them. It never changes, so a graph can keep it while another replaces it.
struct Held {
  std::shared_ptr<Workers> workers;
  bool is_in_place = false;
  std::vector<Matrices> matrices{};     // There are two for a tensor with gate's rows and then up's.
  std::vector<Projection> sources{};    // These describe the same for a Layer.
  std::shared_ptr<const void> entry{};  // It counts them in the workers' Layouts.
};

class Weights {
 public:
  static std::optional<Format> format_of(const Tensor& tensor);

  // Whether the tensor holds routed experts in a type that hostmoe runs.
  static bool can_hold(const Tensor& tensor);

  explicit Weights(const Tensor& tensor);

  // For a product with so many routes. It is null where ggml is faster. The first call may pack the weights.
  std::shared_ptr<const Held> hold(std::int64_t routes);

  // Puts ggml's bytes back if they are lost, and forgets the packed ones, since ggml is about to use its own.
  enum class Reason { is_written, is_read_by_ggml };
  void give_back(Reason reason);

  // In ggml's layout, wherever the weights are.
  void read(std::size_t offset, std::span<std::byte> bytes) const;

  [[nodiscard]] std::span<std::byte> ggmls_bytes() const { return plain_; }

 private:
  [[nodiscard]] bool may_replace_ggmls_copy() const;
  [[nodiscard]] bool is_meant_to_stay() const;
  void take();
  [[nodiscard]] Held held_as(Layout layout) const;
  void unpack(std::size_t offset, std::span<std::byte> bytes) const;
  [[nodiscard]] bool is_quantized() const { return held_->sources.front().format != format_; }
  [[nodiscard]] std::size_t matrix_bytes() const { return plain_.size() / count_ / projection_count_; }

  std::string name_;
  Format format_;
  int projection_count_;
  int count_;
  int outputs_;  // of one projection
  int inputs_;
  std::span<std::byte> plain_;

  mutable std::mutex mutex_;  // Contexts on several threads may share a model.
  Offer offer_;
  GgmlPages pages_;
  std::shared_ptr<Workers> workers_;
  std::shared_ptr<const Held> held_;
};

}  // namespace hostmoe::llama
