// The one interface through which the forward loop multiplies, whether the kernel is built in or comes from oneDNN.
#pragma once

#include <cstddef>
#include <span>

#include "kernels/contract.hpp"

namespace hostmoe::kernels {

// Calls that run at the same time must pass different values of `thread`.
class Multiplier {
 public:
  Multiplier() = default;
  Multiplier(const Multiplier&) = delete;
  Multiplier& operator=(const Multiplier&) = delete;
  virtual ~Multiplier() = default;

  // Call this before the products that have these inputs. It returns false if the multiplier cannot hold them exactly
  // enough, and then another must take its place.
  [[nodiscard]] virtual bool take_inputs(std::span<const void* const> inputs, int thread) = 0;

  virtual void multiply(const Product& product, int thread) = 0;

  [[nodiscard]] virtual std::size_t buffer_bytes() const = 0;
};

// The built-in kernels read their inputs where they lie, and keep no state.
class BuiltinMultiplier final : public Multiplier {
 public:
  explicit BuiltinMultiplier(MultiplyKernel kernel) : kernel_(kernel) {}

  bool take_inputs(std::span<const void* const> /*inputs*/, int /*thread*/) override { return true; }
  void multiply(const Product& product, int /*thread*/) override { kernel_(product); }
  [[nodiscard]] std::size_t buffer_bytes() const override { return 0; }

 private:
  MultiplyKernel kernel_;
};

}  // namespace hostmoe::kernels
