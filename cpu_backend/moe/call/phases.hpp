// What the tiles of each phase do. Every function here runs on many threads at once.
#pragma once

#include "cpu_backend/moe/ahead/coordinator.hpp"
#include "cpu_backend/moe/call/computation.hpp"
#include "cpu_backend/moe/call/workspace.hpp"
#include "cpu_backend/moe/schedule/cut.hpp"
#include "cpu_backend/runtime/job.hpp"
#include "hostmoe/batch.hpp"

namespace hostmoe::moe {

// What a call writes to the batch's output.
enum class Result {
  sums,   // A row for each token has the weighted sum over its experts.
  slots,  // A row for each slot has its expert's own output. The router weights are not read.
};

struct CallOptions {
  Result result = Result::sums;
  SlotFilter filter{};
  const float* addend = nullptr;  // If this is set, it is [tokens, hidden_size] and is added to the output.
};

// The state of one call. It changes only between phases.
struct Call {
  const runtime::Job& job;
  const Computation& computation;
  const kernels::KernelTable& kernels;
  Workspace& workspace;
  Batch batch;
  CallOptions options;
  Chunk chunk;
  int routes = 0;                  // This is chunk.routes(), which would cost a tile one more cache miss.
  std::uint64_t chunk_number = 0;  // See Workspace::number_chunk.
  ahead::Briefing briefing{};

  [[nodiscard]] bool writes_slots() const { return options.result == Result::slots; }
};

void run_count_tile(const Call& call, const Cut& cut, runtime::TileId id);
void run_prepare_tile(const Call& call, const Cut& cut, runtime::TileId id);
void run_fetch_tile(const Call& call, const Cut& cut, runtime::TileId id);
void run_cool_tile(const Call& call, const Cut& cut, runtime::TileId id);
void run_place_tile(const Call& call, const Cut& cut, runtime::TileId id);
void run_gate_up_tile(const Call& call, const Cut& cut, runtime::TileId id);
void run_multiply_tile(const Call& call, const Cut& cut, runtime::TileId id);
void run_down_tile(const Call& call, const Cut& cut, runtime::TileId id);
void run_sum_tile(const Call& call, const Cut& cut, runtime::TileId id);

// Multiplies the piece's rows by its group's tokens, and applies the scales and the bias. The sums are laid out as in
// kernels::Product. `upcoming` is what the thread will read next, or null.
void multiply_piece(const Call& call, const Operator& matrix, const Piece& piece, int thread, float* sums,
                    const std::byte* upcoming);

// For a call that writes slots, these write the zeros of a sorted section's unused ones, and a piece's sums.
void clear_unused_slots(const Call& call, int section);
void write_slots(const Call& call, const Piece& piece, const float* sums);

// For a short chunk, encodes those of the group's tokens that this thread has not yet encoded.
void encode_own_tokens(const Call& call, const RouteGroup& group, int thread);

// Copies the hidden states if the briefing asks for them. It must come before down, which may overwrite them.
void keep_inputs(const Call& call);

// Where a thread finds a token in Workspace::inputs.
inline int input_row(const Call& call, int token, int thread) {
  return call.chunk.is_short ? thread * kShortChunkTokens + token : token;
}

}  // namespace hostmoe::moe
