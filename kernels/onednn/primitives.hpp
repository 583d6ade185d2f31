// oneDNN's matmul primitives, made to run on the calling thread alone.
#pragma once

#include <cstddef>
#include <dnnl.hpp>
#include <span>
#include <unordered_map>
#include <vector>

namespace hostmoe::kernels {

// Keeps oneDNN from starting a thread team, both when it builds a primitive and when it runs one. The limit is
// restored, because the thread may be a caller's.
class SingleThreaded {
 public:
  SingleThreaded();
  SingleThreaded(const SingleThreaded&) = delete;
  SingleThreaded& operator=(const SingleThreaded&) = delete;
  ~SingleThreaded();

 private:
  [[maybe_unused]] int previous_ = 1;
};

// sums[tokens, rows] = inputs[tokens, columns] * weights[columns, rows].
struct MatmulShape {
  dnnl::memory::desc inputs;
  dnnl::memory::desc weights;
  dnnl::memory::desc sums;
};

// Whether oneDNN has more than its reference code for it, which is a thousand times slower.
bool is_optimized(const MatmulShape& shape);

// Primitives of a few shapes, ready for some threads to run at once. Running one needs a SingleThreaded.
class Primitives {
 public:
  // Throws Error unless every shape is optimized.
  Primitives(std::span<const MatmulShape> shapes, int threads);

  void run(std::size_t shape, const void* inputs, const void* weights, void* sums, int thread);

  [[nodiscard]] std::size_t buffer_bytes() const { return threads_.size() * scratchpad_bytes_; }

 private:
  struct Thread {
    dnnl::stream stream;
    dnnl::memory scratchpad;
    std::vector<std::unordered_map<int, dnnl::memory>> arguments;  // for each shape
  };

  std::vector<dnnl::matmul> primitives_;
  std::vector<Thread> threads_;
  std::size_t scratchpad_bytes_ = 1;
};

}  // namespace hostmoe::kernels
