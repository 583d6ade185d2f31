#include "cpu_backend/moe/schedule/chunk.hpp"

#include "cpu_backend/moe/schedule/cut.hpp"
#include "kernels/limits.hpp"

namespace hostmoe::moe {

std::span<const ExpertRoutes> list_experts(std::span<const int> routes_of_expert, std::span<ExpertRoutes> room) {
  std::size_t listed = 0;
  ExpertRoutes last{};
  for (int expert = 0; const int routes : routes_of_expert) {
    if (routes > 0) room[listed++] = last = last.followed_by(expert, routes);
    ++expert;
  }
  return room.first(listed);
}

void limit_chunks(Outline& outline, std::size_t workspace_limit) {
  // With so many tokens for each weight that they read, even 192 cores are bound by arithmetic and not by memory.
  constexpr int kRoutesPerExpert = 128;
  // The usual top-k turns routes into tokens. A lower one gives each expert fewer, but saves room for hidden states.
  constexpr int kUsualTopK = 8;
  // A layer with few experts still gets chunks that outlast their barriers by far. The most keeps counts in an int.
  constexpr int kFewestRoutes = 8192;
  constexpr int kMostRoutes = 1 << 17;
  const int routes = std::clamp(kRoutesPerExpert * outline.experts, kFewestRoutes, kMostRoutes);
  // The caller of Matrices may give each route a token of its own.
  const int tokens = outline.has_down() ? routes / kUsualTopK : routes;

  // These are upper bounds on what Workspace reserves, whichever kernels are chosen. A token may be held as floats, as
  // bf16 and as bytes at once. A thread has its sums, its own tokens, and up to three forms of a panel.
  constexpr double kSortingBytes = 32;
  constexpr double kRowPadding = 2 * kCacheLineBytes;
  constexpr double kFixedThreadBytes = 256 << 10;
  const double output_bytes = 1.0 * sizeof(float) * round_up(outline.down.rows, kernels::kPanelRows);
  const bool keeps_products = !sums_within_tiles(outline, outline.workers);
  const double input_bytes = 2 * (sizeof(float) * outline.first.columns + 2 * kRowPadding);
  const double token_bytes = input_bytes + (keeps_products ? 0 : output_bytes);
  const double route_bytes =
      kSortingBytes + sizeof(float) * outline.down.columns + kRowPadding + (keeps_products ? output_bytes : 0);
  const double thread_bytes = kFixedThreadBytes + kShortChunkTokens * input_bytes +
                              3 * kernels::kPanelRows * std::max(outline.first.row_bytes, outline.down.row_bytes);

  const double room = static_cast<double>(workspace_limit) - (outline.workers + 1) * thread_bytes;
  const double share = std::clamp(room / (tokens * token_bytes + routes * route_bytes), 0.0, 1.0);
  outline.most_chunk_tokens = std::max(static_cast<int>(share * tokens), kShortChunkTokens);
  outline.most_chunk_routes = std::max(static_cast<int>(share * routes), kernels::kMaxTopK);
}

}  // namespace hostmoe::moe
