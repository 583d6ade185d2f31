// The last phase of a layer. One thread sums each output over its token's experts, in the order of their ids, so the
// result does not depend on the cut.
#include <algorithm>
#include <functional>

#include "cpu_backend/moe/call/elements.hpp"
#include "cpu_backend/moe/call/phases.hpp"
#include "cpu_backend/moe/call/products.hpp"

namespace hostmoe::moe {
namespace {

// Where the thread's next tile will begin to read, or null if that is not known.
const std::byte* down_weights_of_next(const Call& call, const Cut& cut, runtime::TileId id) {
  if (!id.next) return nullptr;
  const RowTile next = cut.row_tile(id.partition, *id.next);
  return call.computation.down->store().address({id.partition, next.groups.front().expert, next.rows.first});
}

void add_to_outputs(const Call& call, const RouteGroup& group, int rows, TileScratch& scratch) {
  for (int i = 0; i < group.count; ++i) {
    const Route& route = call.workspace.routing().route(group.first + i);
    const float weight = call.computation.router_weight_on_input ? 1.0F : route.weight;
    call.kernels.add_scaled(scratch.sums[0].data() + i * kernels::kSumsStride, weight, rows,
                            scratch.outputs.data() + route.token * rows);
  }
}

void write_outputs(const Call& call, topology::RowRange rows, TileScratch& scratch) {
  const int outputs = call.computation.outline.down.rows;
  const int real_rows = std::min(rows.count, outputs - rows.first);
  for (int token = 0; token < call.chunk.tokens; ++token) {
    float* values = scratch.outputs.data() + token * rows.count;
    const std::int64_t first = (call.chunk.first_token + token) * outputs + rows.first;
    if (call.addend != nullptr) std::transform(values, values + real_rows, call.addend + first, values, std::plus<>());
    write_floats(call.kernels, values, real_rows, call.batch.output, first);
  }
}

}  // namespace

void run_down_tile(const Call& call, const Cut& cut, runtime::TileId id) {
  const Operator& down = *call.computation.down;
  const RowTile tile = cut.row_tile(id.partition, id.index);
  const bool is_whole = cut.fragments() == 1;
  TileScratch& scratch = call.workspace.scratch(id.thread);
  FragmentSums& meeting = call.workspace.fragment_sums();
  float* sums = scratch.sums[0].data();
  const auto clear_outputs = [&] { std::fill_n(scratch.outputs.data(), call.chunk.tokens * tile.rows.count, 0.0F); };

  if (is_whole) clear_outputs();
  for (std::size_t i = 0; i < tile.groups.size(); ++i) {
    const RouteGroup& group = tile.groups[i];
    const std::byte* upcoming = i + 1 < tile.groups.size()
                                    ? down.store().address({id.partition, tile.groups[i + 1].expert, tile.rows.first})
                                    : down_weights_of_next(call, cut, id);
    multiply_group(call, down, id, group, tile.rows, sums, upcoming);
    is_whole ? add_to_outputs(call, group, tile.rows.count, scratch) : meeting.put(tile.whole, group, sums);
  }
  if (!is_whole) {
    if (!meeting.arrive(tile.whole, cut.fragments())) return;
    clear_outputs();
    for (const RouteGroup& group : call.chunk.groups) {
      meeting.take(tile.whole, group, sums);
      add_to_outputs(call, group, tile.rows.count, scratch);
    }
  }
  write_outputs(call, tile.rows, scratch);
}

}  // namespace hostmoe::moe
