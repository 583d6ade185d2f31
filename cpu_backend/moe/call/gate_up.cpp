// The phases that multiply the hidden states: gate_up for a layer, and multiply for Matrices.
#include <algorithm>

#include "cpu_backend/moe/call/elements.hpp"
#include "cpu_backend/moe/call/phases.hpp"
#include "cpu_backend/moe/call/products.hpp"

namespace hostmoe::moe {
namespace {

// A fragment is one panel of one matrix.
int matrix_of(int fragment) { return fragment / kSlicePanels; }
int row_offset_of(int fragment) { return fragment % kSlicePanels * kernels::kPanelRows; }

// Where the thread's next tile will begin to read, or null if that is not known.
const std::byte* first_weights_of_next(const Call& call, const Cut& cut, runtime::TileId id) {
  if (!id.next) return nullptr;
  const RowTile next = cut.row_tile(id.partition, *id.next);
  return call.computation.first[matrix_of(next.fragment)].store().address(
      {id.partition, next.groups.front().expert, next.rows.first + row_offset_of(next.fragment)});
}

// Leaves each matrix's sums in the thread's scratch memory. It returns false instead if the tile is a fragment, and
// another fragment has yet to finish.
bool multiply_first_matrices(const Call& call, const Cut& cut, runtime::TileId id, const RowTile& tile) {
  const std::vector<Operator>& operators = call.computation.first;
  const RouteGroup& group = tile.groups.front();
  auto& sums = call.workspace.scratch(id.thread).sums;

  if (cut.fragments() == 1) {
    for (std::size_t matrix = 0; matrix < operators.size(); ++matrix) {
      const std::byte* upcoming =
          matrix + 1 < operators.size()
              ? operators[matrix + 1].store().address({id.partition, group.expert, tile.rows.first})
              : first_weights_of_next(call, cut, id);
      multiply_group(call, operators[matrix], id, group, tile.rows, sums[matrix].data(), upcoming);
    }
    return true;
  }

  FragmentSums& meeting = call.workspace.fragment_sums();
  const int first_panel = tile.rows.first / kernels::kSliceColumns * cut.fragments();
  const topology::RowRange rows{tile.rows.first + row_offset_of(tile.fragment), kernels::kPanelRows};
  multiply_group(call, operators[matrix_of(tile.fragment)], id, group, rows, sums[0].data(),
                 first_weights_of_next(call, cut, id));
  meeting.put(first_panel + tile.fragment, group, sums[0].data());
  if (!meeting.arrive(tile.whole, cut.fragments())) return false;
  for (int fragment = 0; fragment < cut.fragments(); ++fragment) {
    meeting.take(first_panel + fragment, group, sums[matrix_of(fragment)].data() + row_offset_of(fragment));
  }
  return true;
}

}  // namespace

void run_gate_up_tile(const Call& call, const Cut& cut, runtime::TileId id) {
  const RowTile tile = cut.row_tile(id.partition, id.index);
  if (!multiply_first_matrices(call, cut, id, tile)) return;

  const RouteGroup& group = tile.groups.front();
  auto& sums = call.workspace.scratch(id.thread).sums;
  const ActivationRows intermediates = call.workspace.intermediates(*call.computation.down, group.count);
  for (int i = 0; i < group.count; ++i) {
    // Without a gate these two are the same, and the activation reads only `up`.
    float* gate = sums[0].data() + i * kernels::kSumsStride;
    const float* up = sums[call.computation.first.size() - 1].data() + i * kernels::kSumsStride;
    call.kernels.activate(call.computation.activation, gate, up, tile.rows.count, gate);
    intermediates.write(group.first + i, tile.rows.first, gate, tile.rows.count);
  }
}

void run_multiply_tile(const Call& call, const Cut& cut, runtime::TileId id) {
  const RowTile tile = cut.row_tile(id.partition, id.index);
  if (!multiply_first_matrices(call, cut, id, tile)) return;

  const RouteGroup& group = tile.groups.front();
  const float* sums = call.workspace.scratch(id.thread).sums[0].data();
  const int outputs = call.computation.outline.first.rows;
  for (int i = 0; i < group.count; ++i) {
    const std::int64_t slot =
        call.chunk.first_token * call.chunk.top_k + call.workspace.routing().route(group.first + i).slot;
    write_floats(call.kernels, sums + i * kernels::kSumsStride, std::min(tile.rows.count, outputs - tile.rows.first),
                 call.batch.output, slot * outputs + tile.rows.first);
  }
}

}  // namespace hostmoe::moe
