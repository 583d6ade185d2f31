// The phases that read no weights: they sort the routes by expert, and encode the hidden states.
#include <algorithm>
#include <array>
#include <utility>

#include "cpu_backend/moe/call/elements.hpp"
#include "cpu_backend/moe/call/phases.hpp"

namespace hostmoe::moe {
namespace {

// Neighbouring threads that encode the same token begin at different columns. Each then fetches only a part of it from
// afar, and finds the rest in their L3 cache.
void encode_token(const Call& call, int token, int thread) {
  constexpr int kStretchColumns = 256;  // As floats, so many are about the lines that a core can wait for at once.
  constexpr int kNeighbours = 8;
  alignas(64) std::array<float, kStretchColumns> values;
  const int inputs = call.computation.outline.inputs;
  const std::int64_t start = (call.chunk.first_token + token) * inputs;
  const int stretches = divide_up(inputs, kStretchColumns);
  const int first = call.chunk.is_short ? thread % kNeighbours * stretches / kNeighbours : 0;
  for (int step = first; step < first + stretches; ++step) {
    const int column = (step < stretches ? step : step - stretches) * kStretchColumns;
    const int count = std::min(kStretchColumns, inputs - column);
    const int padded = round_up(count, kernels::kSliceColumns);
    read_floats(call.kernels, call.batch.hidden_states, start + column, count, values.data());
    std::fill(values.begin() + count, values.begin() + padded, 0.0F);
    for (const kernels::InputCodec* codec : call.computation.input_codecs) {
      call.workspace.inputs(call.computation, *codec)
          .write(input_row(call, token, thread), column, values.data(), padded);
    }
  }
}

}  // namespace

void run_count_tile(const Call& call, const Cut& cut, runtime::TileId id) {
  cut.for_each_chore(id.index,
                     [&](const Chore& chore) { call.workspace.routing().count(call.kernels, *chore.section); });
}

void run_prepare_tile(const Call& call, const Cut& cut, runtime::TileId id) {
  cut.for_each_chore(id.index, [&](const Chore& chore) {
    for (int i = 0; i < chore.tokens; ++i) {
      call.job.between_steps(id.thread);
      encode_token(call, chore.first_token + i, id.thread);
    }
    if (!chore.section) return;

    Routing& routing = call.workspace.routing();
    // A chunk of one section has had no count phase, which saves a barrier.
    if (call.chunk.sections() == 1) {
      routing.count(call.kernels, 0);
      routing.add_up();
    }
    routing.place(*chore.section);
    if (call.writes_slots()) clear_unused_slots(call, *chore.section);
  });
}

void keep_inputs(const Call& call) {
  if (call.briefing.inputs == nullptr) return;
  read_floats(call.kernels, call.batch.hidden_states, 0, call.chunk.tokens * call.computation.outline.inputs,
              call.briefing.inputs);
}

void encode_own_tokens(const Call& call, const RouteGroup& group, int thread) {
  TileScratch& scratch = call.workspace.scratch(thread);
  if (std::exchange(scratch.encoded_chunk, call.chunk_number) != call.chunk_number) scratch.encoded.reset();
  for (int route = group.first; route < group.first + group.count; ++route) {
    const int token = call.workspace.routing().route(route).token;
    if (!scratch.encoded[token]) encode_token(call, token, thread);
    scratch.encoded[token] = true;
  }
}

}  // namespace hostmoe::moe
