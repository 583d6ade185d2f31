#include "cpu_backend/gpu_tier/frame.hpp"

#include <algorithm>
#include <cstring>

#include "base/errors.hpp"
#include "base/rounding.hpp"
#include "cpu_backend/moe/export/copy_job.hpp"

namespace hostmoe::gpu_tier {
namespace {

constexpr std::string_view kScaleTypes[] = {"f32", "f16", "bf16", "e8m0", "e4m3"};  // in the order of ScaleType

// Calls `visit` with each projection, its kind, and its place among the `parts` of one matrix in a frame.
template <class Visit>
void for_each_projection(const moe::LoadedLayer& layer, Visit visit) {
  const std::span<const moe::HeldProjection> all = layer.weights().projections();
  const int parts = static_cast<int>(all.size()) - 1;
  for (int part = 0; part < parts; ++part)
    visit(all[part], part + 1 < parts ? MatrixKind::gate : MatrixKind::up, part, parts);
  visit(all.back(), MatrixKind::down, 0, 1);
}

// Describes so many such matrices, one below the other. The offsets are left at 0.
FrameMatrix describe(const moe::MatrixWriter& writer, const moe::HeldProjection& held, int parts) {
  const CopyBytes bytes = writer.bytes();
  const std::size_t floats = sizeof(float) * parts * held.shape.rows;
  FrameMatrix matrix{.rows = parts * held.shape.rows,
                     .columns = held.shape.columns,
                     .codes = {.bytes = parts * bytes.codes},
                     .row_scales = {.bytes = held.row_scales.empty() && held.expert_scales.empty() ? 0 : floats},
                     .bias = {.bytes = held.bias.empty() ? 0 : floats}};
  const std::optional<kernels::Encoding>& planes = writer.planes();
  const std::optional<Format> format = planes ? planes->recipe.format : held.narrow_format().public_id();
  if (!format) throw unsupported("the experts are held in a private form ({})", held.narrow_format().name);
  matrix.format = *format;
  if (!planes) return matrix;
  matrix.bits = planes->bits;
  matrix.group_rows = planes->group_rows;
  matrix.group_columns = std::min(planes->group_columns, matrix.columns);
  matrix.scale_type = kScaleTypes[static_cast<int>(planes->scale_type)];
  matrix.scales.bytes = parts * bytes.scales;
  matrix.zero_points.bytes = parts * bytes.zero_points;
  if (held.shape.rows % matrix.group_rows != 0 || matrix.columns % matrix.group_columns != 0)
    throw unsupported("the experts' matrices end within a group of weights");
  return matrix;
}

void write_row_values(const moe::HeldProjection& held, int expert, std::span<std::byte> scales,
                      std::span<std::byte> bias) {
  if (!bias.empty()) std::memcpy(bias.data(), held.at(held.bias, expert, 0), bias.size());
  if (scales.empty()) return;
  if (held.expert_scales.empty()) {
    std::memcpy(scales.data(), held.at(held.row_scales, expert, 0), scales.size());
  } else {
    std::fill_n(reinterpret_cast<float*>(scales.data()), held.shape.rows, held.expert_scales[expert]);
  }
}

}  // namespace

FrameLayout layout_of(const kernels::KernelTable& kernels, const moe::LoadedLayer& layer) {
  std::optional<FrameMatrix> gate_up;
  std::optional<FrameMatrix> down;
  for (const int expert : layer.weights().residency().held_experts()) {
    for_each_projection(layer, [&](const moe::HeldProjection& held, MatrixKind kind, int /*part*/, int parts) {
      const FrameMatrix matrix = describe(moe::MatrixWriter(kernels, layer.weights(), {expert, kind}), held, parts);
      std::optional<FrameMatrix>& known = kind == MatrixKind::down ? down : gate_up;
      if (known && *known != matrix) throw unsupported("gate and up, or two experts, differ in their encoding");
      known = matrix;
    });
  }
  if (!gate_up || !down) throw unsupported("the layer holds no expert");
  FrameLayout layout{*gate_up, *down, 0, layer.computation().activation, layer.computation().router_weight_on_input};
  for (FrameMatrix* matrix : {&layout.gate_up, &layout.down}) {
    for (FrameArray* array :
         {&matrix->codes, &matrix->scales, &matrix->zero_points, &matrix->row_scales, &matrix->bias}) {
      array->offset = layout.bytes;
      layout.bytes += round_up(array->bytes, kArrayAlignment);
    }
  }
  return layout;
}

std::array<FrameArray, 10> arrays_of(const FrameLayout& layout) {
  const FrameMatrix& first = layout.gate_up;
  const FrameMatrix& down = layout.down;
  return {first.codes, first.scales, first.zero_points, first.row_scales, first.bias,
          down.codes,  down.scales,  down.zero_points,  down.row_scales,  down.bias};
}

void write_frames(moe::Engine& engine, const TierLayer& layer, std::span<const Move> moves, const Bank& bank,
                  bool background) {
  std::vector<MatrixCopy> copies;
  for (int frame = 0; frame < std::ssize(moves); ++frame) {
    const int expert = moves[frame].expert;
    layer.loaded->weights().residency().check_id(expert);
    for_each_projection(*layer.loaded, [&](const moe::HeldProjection& held, MatrixKind kind, int part, int parts) {
      const FrameMatrix& matrix = kind == MatrixKind::down ? layer.layout.down : layer.layout.gate_up;
      const auto share_of = [&](const FrameArray& array) {
        const std::size_t bytes = array.bytes / parts;
        return bytes == 0 ? std::span<std::byte>() : std::span(bank.at(array, frame) + part * bytes, bytes);
      };
      copies.push_back({expert, kind, share_of(matrix.codes), share_of(matrix.scales), share_of(matrix.zero_points)});
      write_row_values(held, expert, share_of(matrix.row_scales), share_of(matrix.bias));
    });
  }
  moe::CopyJob job(engine, layer.loaded->weights(), copies, background);
  engine.pool().submit(job);
  engine.pool().wait(job);
  job.rethrow();
}

}  // namespace hostmoe::gpu_tier
