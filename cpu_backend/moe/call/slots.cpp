// The output of a call that has a row for each slot.
#include <algorithm>

#include "cpu_backend/moe/call/elements.hpp"
#include "cpu_backend/moe/call/phases.hpp"

namespace hostmoe::moe {
namespace {

int slot_width(const Call& call) {
  const Outline& outline = call.computation.outline;
  return outline.has_down() ? outline.down.rows : outline.first.rows;
}

}  // namespace

void clear_unused_slots(const Call& call, int section) {
  const std::size_t row_size = slot_width(call) * element_bytes(call.batch.output.type);
  std::byte* rows =
      static_cast<std::byte*>(call.batch.output.data) + call.chunk.first_token * call.chunk.top_k * row_size;
  call.workspace.routing().for_unused_slots(
      section, [&](int slot) { std::fill_n(rows + slot * row_size, row_size, std::byte{}); });
}

void write_slots(const Call& call, const Piece& piece, const float* sums) {
  const int width = slot_width(call);
  for (int i = 0; i < piece.group.count; ++i) {
    const std::int64_t slot =
        call.chunk.first_token * call.chunk.top_k + call.workspace.routing().route(piece.group.first + i).slot;
    write_floats(call.kernels, sums + i * kernels::kSumsStride, std::min(piece.rows.count, width - piece.rows.first),
                 call.batch.output, slot * width + piece.rows.first);
  }
}

}  // namespace hostmoe::moe
