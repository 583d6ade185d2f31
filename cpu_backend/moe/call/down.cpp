// The last phases of a layer. One thread sums each output over its token's experts, in the order of their ids, so the
// result does not depend on the cut.
#include <algorithm>
#include <array>
#include <functional>

#include "cpu_backend/moe/call/elements.hpp"
#include "cpu_backend/moe/call/phases.hpp"
#include "cpu_backend/moe/call/prefetch.hpp"

namespace hostmoe::moe {
namespace {

void add_product(const Call& call, const Route& route, const float* product, int rows, float* output) {
  call.kernels.add_scaled(product, call.computation.router_weight_on_input ? 1.0F : route.weight, rows, output);
}

void write_output(const Call& call, int token, topology::RowRange band, float* values) {
  const int outputs = call.computation.outline.down.rows;
  const int real_rows = std::min(band.count, outputs - band.first);
  const std::int64_t first = (call.chunk.first_token + token) * outputs + band.first;
  if (const float* addend = call.options.addend)
    std::transform(values, values + real_rows, addend + first, values, std::plus<>());
  if (float* kept = call.briefing.outputs) std::copy_n(values, real_rows, kept + first);
  if (call.batch.adds_to_output) {
    std::array<float, kBandRows> earlier;
    read_floats(call.kernels, {call.batch.output.data, call.batch.output.type}, first, real_rows, earlier.data());
    std::transform(values, values + real_rows, earlier.data(), values, std::plus<>());
  }
  write_floats(call.kernels, values, real_rows, call.batch.output, first);
}

// The thread gets all of the band's pieces, in order, so it can add each to the outputs at once.
void add_to_own_band(const Call& call, const Piece& piece, int thread) {
  TileScratch& scratch = call.workspace.scratch(thread);
  const int tokens = call.chunk.tokens;
  const std::size_t rows = piece.band.count;
  float* outputs = tokens <= TileScratch::kOutputTokens
                       ? scratch.outputs.data()
                       : call.workspace.down_sums() + std::size_t{1} * tokens * piece.band.first;
  const RouteGroup& group = piece.group;
  if (group.first == 0) std::fill_n(outputs, tokens * rows, 0.0F);
  for (int i = 0; i < group.count; ++i) {
    const Route& route = call.workspace.routing().route(group.first + i);
    add_product(call, route, &scratch.sums[0][i * kernels::kSumsStride], piece.band.count,
                outputs + route.token * rows);
  }
  if (group.first + group.count < call.routes) return;
  for (int token = 0; token < tokens; ++token) {
    call.job.between_steps(thread);
    write_output(call, token, piece.band, outputs + token * rows);
  }
}

// A band's products lie together, route by route.
float* product_of(const Call& call, topology::RowRange band, std::size_t route) {
  return call.workspace.down_sums() + std::size_t{1} * call.routes * band.first + route * band.count;
}

void sum_products(const Call& call, const Chore& chore, int thread) {
  const Routing& routing = call.workspace.routing();
  float* output = call.workspace.scratch(thread).outputs.data();
  for (int token = chore.first_token; token < chore.first_token + chore.tokens; ++token) {
    call.job.between_steps(thread);
    routing.for_routes_of(token, call.chunk.top_k,
                          [&](int route) { prefetch(product_of(call, chore.band, route), chore.band.count); });
    std::fill_n(output, chore.band.count, 0.0F);
    routing.for_routes_of(token, call.chunk.top_k, [&](int route) {
      add_product(call, routing.route(route), product_of(call, chore.band, route), chore.band.count, output);
    });
    write_output(call, token, chore.band, output);
  }
}

void leave_products(const Call& call, const Piece& piece, int thread) {
  TileScratch& scratch = call.workspace.scratch(thread);
  for (int i = 0; i < piece.group.count; ++i) {
    std::copy_n(&scratch.sums[0][i * kernels::kSumsStride], piece.rows.count,
                product_of(call, piece.band, piece.group.first + i) + (piece.rows.first - piece.band.first));
  }
  if (!call.chunk.is_short) return;

  using kernels::kPanelRows;
  const int meeting = kMeetingsPerWorker * call.computation.outline.workers + piece.band.first / kPanelRows;
  if (call.workspace.meetings().arrive(meeting, piece.rows.count * piece.group.count, piece.band.count * call.routes)) {
    sum_products(call, {.tokens = call.chunk.tokens, .band = piece.band}, thread);
  }
}

}  // namespace

void run_down_tile(const Call& call, const Cut& cut, runtime::TileId id) {
  const Operator& down = *call.computation.down;
  TileScratch& scratch = call.workspace.scratch(id.thread);
  cut.for_each_piece(id.index, id.next, [&](const Piece& piece, const std::optional<Piece>& next) {
    const std::byte* upcoming =
        next ? down.weights->address({next->partition, next->group.expert, next->rows.first}) : nullptr;
    multiply_piece(call, down, piece, id.thread, scratch.sums[0].data(), upcoming);
    if (call.writes_slots()) return write_slots(call, piece, scratch.sums[0].data());
    cut.has_whole_bands() ? add_to_own_band(call, piece, id.thread) : leave_products(call, piece, id.thread);
  });
}

void run_sum_tile(const Call& call, const Cut& cut, runtime::TileId id) {
  cut.for_each_chore(id.index, [&](const Chore& chore) { sum_products(call, chore, id.thread); });
}

}  // namespace hostmoe::moe
