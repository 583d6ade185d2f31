#include "cpu_backend/moe/call/methods.hpp"

#include <algorithm>
#include <bit>
#include <utility>

namespace hostmoe::moe {
namespace {

class StoredMethod final : public Method {
 public:
  StoredMethod(const Store& store, std::shared_ptr<kernels::Multiplier> multiplier)
      : Method(std::move(multiplier)), store_(store) {}

  void multiply(kernels::Product& product, PanelId first, std::byte* /*scratch*/, int thread) const override {
    product.weights = store_.locate(first);
    multiplier_->multiply(product, thread);
  }

  [[nodiscard]] std::size_t scratch_bytes() const override { return 0; }

 private:
  const Store& store_;
};

// How many panels fit in so many bytes, as a power of two within a band. The answer is at least two even if they do not
// fit, because a kernel with enough registers multiplies two at once.
int panels_within(std::size_t bytes, std::size_t panel_bytes) {
  constexpr std::size_t kBandPanels = kernels::kMaxTileRows / kernels::kPanelRows;
  return static_cast<int>(std::bit_floor(std::clamp<std::size_t>(bytes / panel_bytes, 2, kBandPanels)));
}

// With few tokens each panel goes alone, and stays in L1. With more, several go together, so that the activations are
// read once for all of them.
class StagedMethod : public Method {
 public:
  StagedMethod(const HeldProjection& weights, const kernels::KernelTable& table, std::size_t l2_bytes,
               std::shared_ptr<kernels::Multiplier> multiplier, const kernels::BuiltinKernel* builtin)
      : Method(std::move(multiplier)),
        weights_(weights),
        table_(table),
        few_tokens_(std::max(kLeastFewTokens, builtin != nullptr ? builtin->direct_tokens : 0)),
        widen_(table.format(weights.shape.format->index).widen) {
    // The longer the stretches that a transposed matrix is read in, the faster, even when the panels then overflow L2.
    // Only the scratch memory that every thread needs limits them.
    constexpr std::size_t kMostTransposedBytes = std::size_t{1} << 20;
    if (!weights.store && weights.source->view(0).is_transposed())
      fewest_panels_ = panels_within(kMostTransposedBytes, weights.source->panel_bytes);

    // The staged panels share L2 with as many that are being prefetched, and with the activations. Yet more of
    // them than suit 512 KiB of L2 gain nothing: twice as many were 3 to 7% slower on Zen 5, which has 1 MiB.
    const std::size_t room = std::min(l2_bytes, std::size_t{512} << 10) * 5 / 16;
    const std::size_t panel_bytes = weights.shape.format->wide().panel_bytes(weights.shape.columns);
    most_panels_ = std::max(fewest_panels_, panels_within(room, panel_bytes));
    staged_bytes_ = round_up(most_panels_ * panel_bytes, kCacheLineBytes);
  }

  void multiply(kernels::Product& product, PanelId first, std::byte* scratch, int thread) const override {
    const int at_once = product.tokens <= few_tokens_ ? fewest_panels_ : most_panels_;
    const int panels = product.panels;
    const auto address_of = [&, afterwards = product.upcoming](int panel) {
      return panel < panels ? weights_.address(first.after(panel)) : afterwards;
    };
    product.weights = scratch;
    product.is_cached = widen_ == nullptr;
    for (int done = 0; done < panels; done += at_once, product.sums += std::ptrdiff_t{at_once} * kernels::kPanelRows) {
      product.panels = std::min(at_once, panels - done);
      if (widen_ == nullptr) {
        product.upcoming = pack(first.after(done), product.panels, scratch, address_of(done + product.panels));
      } else {
        for (int i = 0; i < product.panels; ++i) {
          const std::byte* next = address_of(done + i + 1);
          const PanelId panel = first.after(done + i);
          const std::byte* narrow = weights_.store ? weights_.store->locate(panel) : scratch + staged_bytes_;
          if (!weights_.store) pack(panel, 1, scratch + staged_bytes_, next);
          widen_(narrow, product.columns, scratch + i * product.panel_bytes, next);
        }
        product.upcoming = scratch;  // Widening has prefetched the next panel already.
      }
      multiplier_->multiply(product, thread);
    }
  }

  // A panel that is packed and then widened lies behind the staged ones in between.
  [[nodiscard]] std::size_t scratch_bytes() const override {
    const bool packs_and_widens = widen_ != nullptr && !weights_.store;
    return staged_bytes_ + (packs_and_widens ? round_up(weights_.shape.panel_bytes(), kCacheLineBytes) : 0);
  }

 protected:
  const HeldProjection& weights_;
  const kernels::KernelTable& table_;

 private:
  // Panels beyond the source's rows become zeros. Returns where the kernel should go on prefetching.
  const std::byte* pack(PanelId first, int panels, std::byte* out, const std::byte* upcoming) const {
    const sources::Source& source = *weights_.source;
    const int rows = std::clamp(source.rows - first.row, 0, panels * kernels::kPanelRows);
    if (rows > 0) upcoming = source.pack(table_, {first.expert, first.row, rows}, out, upcoming);
    std::fill(out + divide_up(rows, kernels::kPanelRows) * source.panel_bytes, out + panels * source.panel_bytes,
              std::byte{});
    return upcoming;
  }

  static constexpr int kLeastFewTokens = 8;  // Up to so many, every kernel is bound by memory.

  // A kernel that finishes each panel before the next gains nothing from several, and would prefetch the wrong ones.
  int few_tokens_;
  kernels::WidenKernel widen_;  // This is null unless the format has a codebook.
  int fewest_panels_ = 1;
  int most_panels_;
  std::size_t staged_bytes_;
};

// A kernel can be fed only whole panels, and only FP8 that has been searched for NaN. Staging does that search.
class FedMethod final : public StagedMethod {
 public:
  FedMethod(const HeldProjection& weights, const kernels::KernelTable& table, std::size_t l2_bytes,
            std::shared_ptr<kernels::Multiplier> multiplier, const kernels::BuiltinKernel& kernel)
      : StagedMethod(weights, table, l2_bytes, std::move(multiplier), &kernel), kernel_(kernel) {}

  void multiply(kernels::Product& product, PanelId first, std::byte* scratch, int thread) const override {
    const sources::Source& source = *weights_.source;
    const kernels::MatrixView& matrix = source.view(first.expert);
    const sources::RowSpan rows{first.expert, first.row, product.panels * kernels::kPanelRows};
    if (product.tokens > kernel_.row_tokens || rows.first + rows.count > source.rows || !source.is_checked(rows))
      return StagedMethod::multiply(product, first, scratch, thread);
    if (!matrix.encoding.has_planes()) {
      product.weights = matrix.codes_of(first.row);
      return kernel_.multiply_rows(product);
    }
    for (; product.panels > 0; --product.panels, first = first.after(1), product.sums += kernels::kPanelRows) {
      const std::optional<kernels::LooseRows> codes = matrix.pack_scales(table_, first.row, scratch);
      if (!codes) return StagedMethod::multiply(product, first, scratch, thread);
      kernels::Product one = product;
      one.weights = scratch;
      one.panels = 1;
      one.loose = *codes;
      if (product.panels > 1) one.upcoming = weights_.address(first.after(1));
      kernel_.multiply_loose(one);
    }
  }

 private:
  kernels::BuiltinKernel kernel_;
};

// Whether the kernel has a feed for every expert's matrix. That for blocks takes only rows that lie end to end.
bool can_feed(const sources::Source& source, const kernels::BuiltinKernel& kernel) {
  for (int expert = 0; expert < source.experts; ++expert) {
    const kernels::MatrixView& matrix = source.view(expert);
    const bool by_blocks = kernel.multiply_rows != nullptr && matrix.has_rows_of_blocks() &&
                           matrix.row_stride() * kernels::kPanelRows == source.panel_bytes &&
                           matrix.row_stride() == source.row_size;
    const bool by_codes = kernel.multiply_loose != nullptr && matrix.encoding.has_planes() &&
                          matrix.encoding.bits == 4 && !matrix.is_transposed();
    if (!by_blocks && !by_codes) return false;
  }
  return true;
}

}  // namespace

std::unique_ptr<const Method> choose_method(const HeldProjection& weights, const kernels::KernelTable& table,
                                            std::size_t l2_bytes, std::shared_ptr<kernels::Multiplier> multiplier,
                                            const kernels::BuiltinKernel* builtin) {
  const kernels::FormatInfo& format = *weights.shape.format;
  const bool has_codebook = &format.wide() != &format;
  if (weights.store && !has_codebook) return std::make_unique<StoredMethod>(*weights.store, std::move(multiplier));
  if (!has_codebook && builtin != nullptr && can_feed(*weights.source, *builtin))
    return std::make_unique<FedMethod>(weights, table, l2_bytes, std::move(multiplier), *builtin);
  return std::make_unique<StagedMethod>(weights, table, l2_bytes, std::move(multiplier), builtin);
}

}  // namespace hostmoe::moe
