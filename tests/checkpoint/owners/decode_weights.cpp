// decode_weights CHECKPOINT LAYER FOLDER writes gate, up and down as [experts, outputs, inputs] floats, scales applied,
// for the comparison with the formats' owners. It fails unless each instruction set's tiles see the same values.
#include <fmt/format.h>

#include <cmath>

#include "hostmoe/hostmoe.hpp"
#include "io/safetensors.hpp"
#include "sources/source.hpp"
#include "tests/support/usable_tables.hpp"

namespace hostmoe {
namespace {

using kernels::kPanelRows;

void check_tiles(const sources::Source& source, sources::RowSpan span, const float* decoded) {
  const kernels::FormatInfo& format = source.format;
  const int columns = format.packed_columns(source.columns);
  std::vector<std::byte> panel(format.panel_bytes(columns));
  std::vector<std::byte> wide(format.wide().panel_bytes(columns));
  std::vector<float> values(static_cast<std::size_t>(columns) * kPanelRows);
  for (const kernels::KernelTable* table : kernels::usable_tables()) {
    source.pack(*table, span, panel.data(), panel.data());
    const kernels::WidenKernel widen = table->format(format.index).widen;
    if (widen != nullptr) widen(panel.data(), columns, wide.data(), wide.data());
    table->format(format.wide_index)
        .expand(widen != nullptr ? wide.data() : panel.data(), columns, values.data(), kPanelRows);
    for (int i = 0; i < span.count * source.columns; ++i) {
      if (values[i % source.columns * kPanelRows + i / source.columns] != decoded[i]) {
        throw Error(ErrorKind::other, fmt::format("the {} tiles decode {} otherwise", table->isa, format.name));
      }
    }
  }
}

void write(const Projection& projection, const std::filesystem::path& folder, const std::string& name) {
  const sources::Source& source = *projection.source.rows;
  std::vector<float> weights(static_cast<std::size_t>(source.experts) * source.rows * source.columns);
  for (int expert = 0; expert < source.experts; ++expert) {
    const std::vector<std::byte> rows = source.read(expert);
    const auto out = [&](int row) {
      return &weights[(static_cast<std::size_t>(expert) * source.rows + row) * source.columns];
    };
    for (int row = 0; row < source.rows; ++row)
      source.format.decode_row(&rows[row * source.row_size], source.columns, out(row));
    for (int row = 0; row < source.rows; row += kPanelRows)
      check_tiles(source, {expert, row, std::min(kPanelRows, source.rows - row)}, out(row));
  }
  for (std::size_t i = 0; !projection.scales.empty() && i < weights.size(); ++i) {
    weights[i] *= projection.scales[i / (weights.size() / projection.scales.size())];
  }
  io::write_safetensors(folder / (name + ".decoded"), name,
                        {"F32", {source.experts, source.rows, source.columns}, std::as_bytes(std::span(weights))});
  fmt::print("{}\n", source.format.name);
}

}  // namespace
}  // namespace hostmoe

int main(int count, char** arguments) try {
  if (count != 4) throw hostmoe::Error(hostmoe::ErrorKind::other, "usage: decode_weights CHECKPOINT LAYER FOLDER");
  const hostmoe::Experts experts = hostmoe::Checkpoint::open(arguments[1]).experts(std::stoi(arguments[2]));
  hostmoe::write(experts.gate, arguments[3], "gate");
  hostmoe::write(experts.up, arguments[3], "up");
  hostmoe::write(experts.down, arguments[3], "down");
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
