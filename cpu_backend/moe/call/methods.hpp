// A method is one way to multiply by a projection. Kernels compute on packed panels, and the methods differ in how the
// weights become panels:
//
//   method   the weights are in                       the panels are
//   stored   a store                                  read where they are
//   staged   a store, in a codebook format            widened into the thread's scratch memory first
//   staged   a source                                 packed into that memory first, and widened if need be
//   fed      a source, as blocks or as 4-bit planes   packed by the kernel, block by block, as it comes to each
//
// Feeding hides the packing behind the reads from memory. That pays only for a few tokens, so a fed method stages the
// weights for larger groups. All methods give the same bits. The load chooses, and a call sees only the interface.
#pragma once

#include <memory>
#include <span>

#include "cpu_backend/moe/store/held_projection.hpp"
#include "kernels/multiplier.hpp"

namespace hostmoe::moe {

// Calls that run at the same time must pass different values of `thread`.
class Method {
 public:
  explicit Method(std::shared_ptr<kernels::Multiplier> multiplier) : multiplier_(std::move(multiplier)) {}
  Method(const Method&) = delete;
  Method& operator=(const Method&) = delete;
  virtual ~Method() = default;

  // See kernels::Multiplier.
  [[nodiscard]] bool take_inputs(std::span<const void* const> inputs, int thread) const {
    return multiplier_->take_inputs(inputs, thread);
  }

  // Supplies the product's weights, which are the panels from `first` on, and computes it. It allocates nothing.
  virtual void multiply(kernels::Product& product, PanelId first, std::byte* scratch, int thread) const = 0;

  // Each thread needs so much scratch memory.
  [[nodiscard]] virtual std::size_t scratch_bytes() const = 0;

 protected:
  const std::shared_ptr<kernels::Multiplier> multiplier_;
};

// The weights must outlive the result. `builtin` has the kernels that can read a source, and is null for oneDNN.
std::unique_ptr<const Method> choose_method(const HeldProjection& weights, const kernels::KernelTable& table,
                                            std::size_t l2_bytes, std::shared_ptr<kernels::Multiplier> multiplier,
                                            const kernels::BuiltinKernel* builtin);

}  // namespace hostmoe::moe
