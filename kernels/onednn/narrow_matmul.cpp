// oneDNN's bf16 and int8 primitives, which is how AMX is reached. A packed bf16 or int8 panel is already the blocked
// layout that they read.
#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <new>
#include <vector>

#include "kernels/onednn/kind.hpp"
#include "kernels/onednn/primitives.hpp"

namespace hostmoe::kernels {
namespace {

using Type = dnnl::memory::data_type;
using Tag = dnnl::memory::format_tag;

constexpr int kRowStep = 16;          // the height of an AMX register; inputs are padded to a multiple of it
constexpr int kCallPanels = 2;        // decoded, they stay in L2 even at 8,192 columns
constexpr int kDecodedColumns = 256;  // whole blocks of every format; as floats they stay in L1

// The int8 primitive gets unsigned inputs: for signed ones, CPUs without AMX would take reference code. The first row
// is a constant, whose product is what the offset of the high bytes adds. Each token's high and low bytes follow.
int input_rows(Operands operands, int tokens) { return operands == Operands::packed_int8 ? 1 + 2 * tokens : tokens; }

int row_steps(Operands operands, int tokens) { return (input_rows(operands, tokens) + kRowStep - 1) / kRowStep; }

// [row steps][panels]
std::vector<MatmulShape> narrow_shapes(OneDnnKind kind) {
  const bool bytes = kind.operands == Operands::packed_int8;
  std::vector<MatmulShape> shapes;
  for (int height = kRowStep; height <= kRowStep * row_steps(kind.operands, kMaxTileTokens); height += kRowStep) {
    for (int rows = kPanelRows; rows <= kCallPanels * kPanelRows; rows += kPanelRows) {
      shapes.push_back(
          {{{height, kind.columns}, bytes ? Type::u8 : Type::bf16, Tag::ab},
           {{kind.columns, rows}, bytes ? Type::s8 : Type::bf16, bytes ? Tag::BA16a16b4a : Tag::BA16a16b2a},
           {{height, rows}, bytes ? Type::s32 : Type::f32, Tag::ab}});
    }
  }
  return shapes;
}

// Left untouched, so that its pages go to the node of the thread that uses it.
template <class T>
class Buffer {
 public:
  explicit Buffer(std::size_t count)
      : bytes_(count * sizeof(T)), data_(static_cast<T*>(operator new(bytes_, kAlignment))) {}

  [[nodiscard]] T* data() const { return data_.get(); }
  [[nodiscard]] std::size_t bytes() const { return bytes_; }

 private:
  static constexpr std::align_val_t kAlignment{64};

  struct Free {
    void operator()(T* data) const { operator delete(data, kAlignment); }
  };

  std::size_t bytes_;
  std::unique_ptr<T, Free> data_;
};

class NarrowMatmul final : public Multiplier {
 public:
  NarrowMatmul(const KernelTable& table, OneDnnKind kind, int threads)
      : table_(table), operands_(kind.operands), columns_(kind.columns), primitives_(narrow_shapes(kind), threads) {
    const std::size_t columns = columns_;
    const std::size_t height = std::size_t{kRowStep} * row_steps(operands_, kMaxTileTokens);
    for (int thread = 0; thread < threads; ++thread) {
      buffers_.push_back({.floats = Buffer<float>(std::size_t{kDecodedColumns} * kPanelRows),
                          .inputs = Buffer<std::uint8_t>(height * input_row_bytes()),
                          .weights = Buffer<std::uint32_t>(is_decoded() ? kCallPanels * kPanelRows * columns / 2 : 0),
                          .sums = Buffer<std::byte>(height * kCallPanels * kPanelRows * sizeof(float))});
    }
  }

  bool take_inputs(std::span<const void* const> inputs, int thread) override {
    Buffers& own = buffers_[thread];
    std::uint8_t* row = own.inputs.data();
    if (is_int8()) row = std::fill_n(row, columns_, kSplitOffset >> 8);
    for (std::size_t token = 0; token < inputs.size(); ++token, row += 2 * columns_) {
      if (!is_int8()) {
        std::memcpy(row, inputs[token], input_row_bytes());
      } else if (!table_.matmul.split_bytes(static_cast<const float*>(inputs[token]), columns_, own.scales[token], row,
                                            row + columns_)) {
        return false;
      }
    }
    return true;
  }

  // Padding rows hold stale values, which only reach sums that nobody reads.
  void multiply(const Product& product, int thread) override {
    const SingleThreaded limit;
    const Buffers& own = buffers_[thread];
    for (int first = 0; first < product.panels; first += kCallPanels) {
      const int panels = std::min(kCallPanels, product.panels - first);
      const std::byte* packed = product.weights + first * product.panel_bytes;
      for (int i = 0; i < panels && is_decoded(); ++i) {
        decode(packed + i * product.panel_bytes, product.panel_bytes, product.expand, own, i);
      }
      primitives_.run((row_steps(operands_, product.tokens) - 1) * kCallPanels + panels - 1, own.inputs.data(),
                      is_decoded() ? static_cast<const void*>(own.weights.data()) : packed, own.sums.data(), thread);
      for (int token = 0; token < product.tokens; ++token) {
        give_sums(own, token, panels * kPanelRows, product.sums + token * kSumsStride + first * kPanelRows);
      }
    }
  }

  [[nodiscard]] std::size_t buffer_bytes() const override {
    const Buffers& each = buffers_.front();
    return buffers_.size() * (each.floats.bytes() + each.inputs.bytes() + each.weights.bytes() + each.sums.bytes()) +
           primitives_.buffer_bytes();
  }

 private:
  struct alignas(64) Buffers {
    Buffer<float> floats;  // some columns of a panel
    Buffer<std::uint8_t> inputs;
    Buffer<std::uint32_t> weights;
    Buffer<std::byte> sums;
    std::array<float, kMaxTileTokens> scales{};
  };

  [[nodiscard]] bool is_int8() const { return operands_ == Operands::packed_int8; }
  [[nodiscard]] bool is_decoded() const { return operands_ == Operands::decoded_bf16; }
  [[nodiscard]] int input_row_bytes() const { return is_int8() ? columns_ : 2 * columns_; }

  void decode(const std::byte* panel, std::size_t panel_bytes, ExpandKernel expand, const Buffers& own,
              int place) const {
    for (int first = 0; first < columns_; first += kDecodedColumns) {
      const int columns = std::min(kDecodedColumns, columns_ - first);
      expand(panel + panel_bytes * first / columns_, columns, own.floats.data(), kPanelRows);
      table_.matmul.pair_columns(own.floats.data(), columns,
                                 own.weights.data() + (place * columns_ + first) / 2 * kPanelRows);
    }
  }

  void give_sums(const Buffers& own, int token, int rows, float* out) const {
    if (!is_int8()) {
      std::copy_n(reinterpret_cast<const float*>(own.sums.data()) + token * rows, rows, out);
      return;
    }
    const auto* offset = reinterpret_cast<const std::int32_t*>(own.sums.data());
    const std::int32_t* high = offset + (1 + 2 * token) * rows;
    const std::int32_t* low = high + rows;
    const float scale = own.scales[token];
    for (int row = 0; row < rows; ++row) {
      out[row] = scale * (256 * static_cast<float>(high[row] - offset[row]) + static_cast<float>(low[row]));
    }
  }

  const KernelTable& table_;
  Operands operands_;
  int columns_;
  Primitives primitives_;
  std::vector<Buffers> buffers_;
};

}  // namespace

std::unique_ptr<Multiplier> make_narrow_matmul(const KernelTable& table, OneDnnKind kind, int threads) {
  return std::make_unique<NarrowMatmul>(table, kind, threads);
}

bool has_narrow_matmul(OneDnnKind kind) {
  // The blocked layout has 64 int8 columns to a block, and 255 * 128 times the columns must fit 32 bits.
  if (kind.operands == Operands::packed_int8 && (kind.columns % 64 != 0 || kind.columns > 65536)) return false;
  return std::ranges::all_of(narrow_shapes(kind), [](const MatmulShape& shape) { return is_optimized(shape); });
}

}  // namespace hostmoe::kernels
