// Weights of any format are decoded to floats, some columns at a time, for oneDNN's sgemm.

#include <algorithm>
#include <array>
#include <vector>

#include "base/errors.hpp"
#include "kernels/onednn/choice.hpp"
#include "kernels/onednn/kind.hpp"
#include "kernels/onednn/primitives.hpp"

namespace hostmoe::kernels {
namespace {

// So many columns of a panel are whole blocks of every format, and stay near the core once decoded. On Zen 3 that gives
// 87% of sgemm's rate on large matrices; 256 columns give 82%, and prefetching adds nothing.
constexpr int kColumnsAtOnce = 512;

// The extra cache line keeps the tokens from sharing a few L1 sets.
constexpr int kInputStride = kColumnsAtOnce + 16;

class FloatMatmul final : public Multiplier {
 public:
  explicit FloatMatmul(int threads) : buffers_(threads) {
    // It generates its code on first use, and has other code for one token.
    const SingleThreaded limit;
    std::vector<float> sums(std::size_t{kMaxTileTokens} * kSumsStride);
    for (const int tokens : {1, kMaxTileTokens}) {
      for (const bool adds : {false, true}) run(buffers_[0], tokens, kColumnsAtOnce, adds, sums.data());
    }
  }

  bool take_inputs(std::span<const void* const> /*inputs*/, int /*thread*/) override { return true; }

  void multiply(const Product& product, int thread) override {
    const SingleThreaded limit;
    Buffers& own = buffers_[thread];
    for (int first = 0; first < product.columns; first += kColumnsAtOnce) {
      const int columns = std::min(kColumnsAtOnce, product.columns - first);
      const std::byte* blocks = product.weights + product.panel_bytes * first / product.columns;
      for (int token = 0; token < product.tokens; ++token) {
        std::copy_n(static_cast<const float*>(product.inputs[token]) + first, columns,
                    &own.inputs[token * kInputStride]);
      }
      for (int panel = 0; panel < product.panels; ++panel) {
        product.expand(blocks + panel * product.panel_bytes, columns, own.weights.data(), kPanelRows);
        run(own, product.tokens, columns, first > 0, product.sums + panel * kPanelRows);
      }
    }
  }

  [[nodiscard]] std::size_t buffer_bytes() const override { return buffers_.size() * sizeof(Buffers); }

 private:
  struct Buffers {
    alignas(64) std::array<float, std::size_t{kMaxTileTokens} * kInputStride> inputs{};
    alignas(64) std::array<float, std::size_t{kColumnsAtOnce} * kPanelRows> weights{};
  };

  static void run(const Buffers& own, int tokens, int columns, bool adds, float* sums) {
    const dnnl::status status = dnnl::sgemm('N', 'N', tokens, kPanelRows, columns, 1, own.inputs.data(), kInputStride,
                                            own.weights.data(), kPanelRows, adds ? 1 : 0, sums, kSumsStride);
    if (status == dnnl::status::out_of_memory) throw std::bad_alloc();
    if (status != dnnl::status::success)
      throw other_error("oneDNN {}: sgemm failed with status {}", onednn_version(), static_cast<int>(status));
  }

  std::vector<Buffers> buffers_;
};

}  // namespace

std::unique_ptr<Multiplier> make_float_matmul(int threads) { return std::make_unique<FloatMatmul>(threads); }

}  // namespace hostmoe::kernels
