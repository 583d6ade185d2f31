#include "sources/expert_map.hpp"

#include <algorithm>
#include <forward_list>
#include <vector>

#include "sources/row_source.hpp"

namespace hostmoe::sources {
namespace {

class MappedRows final : public RowSource {
 public:
  MappedRows(std::shared_ptr<const RowSource> source, std::span<const int> map)
      : RowSource(source->nominal_format, source->format, static_cast<int>(map.size()), source->rows, source->columns),
        source_(std::move(source)),
        map_(map.begin(), map.end()) {}

  const std::byte* pack(const kernels::KernelTable& table, RowRun run, std::byte* panels,
                        const std::byte* upcoming) const override {
    return source_->pack(table, mapped(run), panels, upcoming);
  }

  void load(const kernels::KernelTable& table, RowRun run, std::byte* panels, LoadBuffers& buffers) const override {
    source_->load(table, mapped(run), panels, buffers);
  }

  [[nodiscard]] std::optional<kernels::LooseRows> pack_scales(const kernels::KernelTable& table, int expert,
                                                              int first_row, std::byte* panel) const override {
    return source_->pack_scales(table, map_[expert], first_row, panel);
  }

  [[nodiscard]] const std::byte* address(int expert, int row) const override {
    return source_->address(map_[expert], row);
  }

  [[nodiscard]] std::vector<Planes> planes() const override {
    const std::vector<Planes> all = source_->planes();
    std::vector<Planes> chosen;
    if (!all.empty()) std::ranges::transform(map_, std::back_inserter(chosen), [&](int expert) { return all[expert]; });
    return chosen;
  }

  [[nodiscard]] bool owns_bytes() const override { return source_->owns_bytes(); }
  [[nodiscard]] std::optional<PlainRow> plain_row(int expert, int row) const override {
    return source_->plain_row(map_[expert], row);
  }
  [[nodiscard]] bool is_checked(RowRun run) const override { return source_->is_checked(mapped(run)); }
  [[nodiscard]] bool is_transposed() const override { return source_->is_transposed(); }
  [[nodiscard]] Extents extents(int expert) const override { return source_->extents(map_[expert]); }
  [[nodiscard]] std::optional<int> layer() const override { return source_->layer(); }
  void check_unchanged() const override { source_->check_unchanged(); }
  [[nodiscard]] std::vector<SourceFile> files(int expert) const override { return source_->files(map_[expert]); }
  void release(int expert) const override { source_->release(map_[expert]); }

 private:
  [[nodiscard]] RowRun mapped(RowRun run) const { return {map_[run.expert], run.first, run.count}; }

  std::shared_ptr<const RowSource> source_;
  std::vector<int> map_;
};

struct Owner {
  std::shared_ptr<const void> source;
  std::forward_list<std::vector<float>> scales_and_biases;
};

}  // namespace

Experts map_experts(const Experts& source, std::span<const int> map) {
  const auto owner = std::make_shared<Owner>();
  owner->source = source.owner;
  const auto map_values = [&](std::span<const float> values) -> std::span<const float> {
    const std::size_t each = values.size() / source.count;
    std::vector<float>& mapped = owner->scales_and_biases.emplace_front();
    for (const int expert : map) std::ranges::copy(values.subspan(expert * each, each), std::back_inserter(mapped));
    return mapped;
  };
  const auto map_projection = [&](const Projection& projection, int rows, int columns) {
    return Projection{.format = projection.format,
                      .scales = map_values(projection.scales),
                      .bias = map_values(projection.bias),
                      .source = std::make_shared<MappedRows>(rows_of(projection, source.count, rows, columns), map)};
  };
  Experts experts = source;
  experts.count = static_cast<int>(map.size());
  if (source.activation.gated())
    experts.gate = map_projection(source.gate, source.intermediate_size, source.hidden_size);
  experts.up = map_projection(source.up, source.intermediate_size, source.hidden_size);
  experts.down = map_projection(source.down, source.hidden_size, source.intermediate_size);
  experts.owner = owner;
  return experts;
}

}  // namespace hostmoe::sources
