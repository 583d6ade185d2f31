// The phases that multiply the hidden states: gate_up for a layer, and multiply for Matrices.
#include <algorithm>

#include "cpu_backend/moe/call/phases.hpp"
#include "cpu_backend/moe/call/prefetch.hpp"

namespace hostmoe::moe {
namespace {

using kernels::kSumsStride;

// The activation needs a slice's worth of rows from both gate and up, which is four panels. With very many workers,
// those panels go to different ones, as fragments.
int matrix_of(int fragment) { return fragment / kSlicePanels; }
int row_offset_of(int fragment) { return fragment % kSlicePanels * kernels::kPanelRows; }

const std::byte* first_weights_of(const Call& call, const std::optional<Piece>& piece) {
  if (!piece) return nullptr;
  const int fragment = piece->fragment.value_or(0);
  return call.computation.first[matrix_of(fragment)].weights->address(
      {piece->partition, piece->group.expert, piece->rows.first + row_offset_of(fragment)});
}

// Returns whether this was the last fragment of its slice, in which case the sums of all are in the scratch memory.
bool multiply_fragment(const Call& call, const Piece& slice, int fragment, int thread, const std::byte* upcoming) {
  using kernels::kPanelRows;
  auto& sums = call.workspace.scratch(thread).sums;
  const RouteGroup& group = slice.group;
  const int fragments = call.computation.outline.first.matrices * kSlicePanels;
  const auto shared = [&](int i, int each) {
    const std::size_t place = slice.rows.first / kernels::kSliceColumns * call.routes + group.first + i;
    return call.workspace.fragment_sums() + (place * fragments + each) * kPanelRows;
  };

  Piece panel = slice;
  panel.rows = {slice.rows.first + row_offset_of(fragment), kPanelRows};
  multiply_piece(call, call.computation.first[matrix_of(fragment)], panel, thread, sums[0].data(), upcoming);
  for (int i = 0; i < group.count; ++i) std::copy_n(&sums[0][i * kSumsStride], kPanelRows, shared(i, fragment));
  if (!call.workspace.meetings().arrive(slice.meeting, 1, fragments)) return false;
  prefetch(shared(0, 0), group.count * fragments * kPanelRows);
  for (int i = 0; i < group.count; ++i) {
    for (int each = 0; each < fragments; ++each) {
      std::copy_n(shared(i, each), kPanelRows, &sums[matrix_of(each)][i * kSumsStride + row_offset_of(each)]);
    }
  }
  return true;
}

// Calls `finish` for each piece of the tile whose sums are complete. Each matrix has its own in the scratch memory.
template <class Finish>
void multiply_first_matrices(const Call& call, const Cut& cut, runtime::TileId id, Finish finish) {
  const std::vector<Operator>& operators = call.computation.first;
  auto& sums = call.workspace.scratch(id.thread).sums;
  cut.for_each_piece(id.index, id.next, [&](const Piece& piece, const std::optional<Piece>& next) {
    if (call.chunk.is_short) encode_own_tokens(call, piece.group, id.thread);
    if (piece.fragment) {
      if (multiply_fragment(call, piece, *piece.fragment, id.thread, first_weights_of(call, next))) finish(piece, sums);
      return;
    }
    for (std::size_t matrix = 0; matrix < operators.size(); ++matrix) {
      const std::byte* upcoming =
          matrix + 1 < operators.size()
              ? operators[matrix + 1].weights->address({piece.partition, piece.group.expert, piece.rows.first})
              : first_weights_of(call, next);
      multiply_piece(call, operators[matrix], piece, id.thread, sums[matrix].data(), upcoming);
    }
    finish(piece, sums);
  });
}

}  // namespace

void run_gate_up_tile(const Call& call, const Cut& cut, runtime::TileId id) {
  if (id.index == 0) keep_inputs(call);
  multiply_first_matrices(call, cut, id, [&](const Piece& piece, auto& sums) {
    const ActivationRows intermediates = call.workspace.intermediates(call.computation, piece.group.expert_routes);
    for (int i = 0; i < piece.group.count; ++i) {
      // Without a gate these two are the same, and the activation reads only `up`.
      float* gate = &sums[0][i * kSumsStride];
      const float* up = &sums[call.computation.first.size() - 1][i * kSumsStride];
      call.kernels.activate(call.computation.activation, gate, up, piece.rows.count, gate);
      intermediates.write(piece.group.first + i, piece.rows.first, gate, piece.rows.count);
    }
  });
}

void run_multiply_tile(const Call& call, const Cut& cut, runtime::TileId id) {
  multiply_first_matrices(call, cut, id,
                          [&](const Piece& piece, auto& sums) { write_slots(call, piece, sums[0].data()); });
}

}  // namespace hostmoe::moe
