// Weights of any format are decoded to floats, a piece at a time.
#include <algorithm>
#include <array>
#include <functional>
#include <vector>

#include "kernels/onednn/matmuls.hpp"
#include "kernels/onednn/primitives.hpp"

namespace hostmoe::kernels {
namespace {

// A few fixed shapes serve every layer, and products are padded to them.
// A piece of 256 columns holds whole blocks of every format and, decoded, stays in L2.
constexpr int kPieceColumns = 256;
// A primitive sums this many columns in one chain. With longer ones, float rounding errs more than in ggml.
constexpr int kChainColumns = kSliceColumns;
constexpr std::array kPieceRows = {16, 32, 64, kMaxTileRows};
constexpr std::array kPieceTokens = {1, 4, 8, 16, 24, 32, 48, kMaxTileTokens};

template <std::size_t Size>
std::size_t first_that_holds(const std::array<int, Size>& sizes, int count) {
  return std::lower_bound(sizes.begin(), sizes.end(), count) - sizes.begin();
}

dnnl::memory::desc matrix(int rows, int columns) {
  return {{rows, columns}, dnnl::memory::data_type::f32, dnnl::memory::format_tag::ab};
}

// [kPieceTokens][kPieceRows]
std::vector<MatmulShape> float_shapes() {
  std::vector<MatmulShape> shapes;
  for (const int tokens : kPieceTokens) {
    for (const int rows : kPieceRows) {
      shapes.push_back({matrix(tokens, kChainColumns), matrix(kChainColumns, rows), matrix(tokens, rows), true});
    }
  }
  return shapes;
}

class FloatMatmul final : public Multiplier {
 public:
  explicit FloatMatmul(int threads) : primitives_(float_shapes(), threads), buffers_(threads) {
    // Some implementations generate their code on first use.
    const SingleThreaded limit;
    for (std::size_t shape = 0; shape < kPieceTokens.size() * kPieceRows.size(); ++shape) {
      primitives_.run(shape, buffers_[0].inputs.data(), buffers_[0].weights.data(), buffers_[0].sums.data(), 0);
    }
  }

  bool take_inputs(std::span<const void* const> /*inputs*/, int /*thread*/) override { return true; }

  // Padding tokens and rows hold stale values, which only reach sums that nobody reads.
  void multiply(const Product& product, int thread) override {
    const SingleThreaded limit;
    Buffers& own = buffers_[thread];
    const int rows = product.panels * kPanelRows;
    const std::size_t row_class = first_that_holds(kPieceRows, rows);
    const std::size_t token_class = first_that_holds(kPieceTokens, product.tokens);
    const std::size_t shape = token_class * kPieceRows.size() + row_class;
    const int stride = kPieceRows[row_class];

    for (int token = 0; token < product.tokens; ++token) std::fill_n(product.sums + token * kSumsStride, rows, 0.0F);
    for (int first = 0; first < product.columns; first += kPieceColumns) {
      const int columns = std::min(kPieceColumns, product.columns - first);
      const std::byte* blocks = product.weights + product.panel_bytes * first / product.columns;
      for (int panel = 0; panel < product.panels; ++panel) {
        product.expand(blocks + panel * product.panel_bytes, columns, own.weights.data() + panel * kPanelRows, stride);
      }
      std::fill_n(own.sums.data(), kPieceTokens[token_class] * stride, 0.0F);
      for (int column = 0; column < columns; column += kChainColumns) {
        for (int token = 0; token < product.tokens; ++token) {
          std::copy_n(static_cast<const float*>(product.inputs[token]) + first + column, kChainColumns,
                      own.inputs.data() + token * kChainColumns);
        }
        primitives_.run(shape, own.inputs.data(), own.weights.data() + column * stride, own.sums.data(), thread);
      }
      for (int token = 0; token < product.tokens; ++token) {
        float* sums = product.sums + token * kSumsStride;
        std::transform(sums, sums + rows, own.sums.data() + token * stride, sums, std::plus<>());
      }
    }
  }

  [[nodiscard]] std::size_t buffer_bytes() const override {
    return buffers_.size() * sizeof(Buffers) + primitives_.buffer_bytes();
  }

 private:
  struct Buffers {
    alignas(64) std::array<float, std::size_t{kMaxTileTokens} * kChainColumns> inputs{};
    alignas(64) std::array<float, std::size_t{kPieceColumns} * kMaxTileRows> weights{};
    alignas(64) std::array<float, std::size_t{kMaxTileTokens} * kMaxTileRows> sums{};
  };

  Primitives primitives_;
  std::vector<Buffers> buffers_;
};

}  // namespace

std::unique_ptr<Multiplier> make_float_matmul(int threads) { return std::make_unique<FloatMatmul>(threads); }

}  // namespace hostmoe::kernels
