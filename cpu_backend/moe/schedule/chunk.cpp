#include "cpu_backend/moe/schedule/chunk.hpp"

#include "base/limits.hpp"
#include "cpu_backend/moe/schedule/cut.hpp"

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

ChunkLimits chunk_limits(const Outline& outline, const WorkspaceNeeds& needs, std::size_t bytes) {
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

  const std::size_t output = sizeof(float) * round_up(outline.down.rows, kernels::kPanelRows);
  const bool keeps_products = !sums_within_tiles(outline, outline.workers);
  const auto bytes_for = [&](std::size_t some_tokens, std::size_t some_routes) {
    return static_cast<double>(some_tokens * needs.token + some_routes * needs.route +
                               (keeps_products ? some_routes : some_tokens) * output);
  };
  const double room =
      static_cast<double>(bytes) - static_cast<double>((outline.workers + 1) * needs.thread + needs.other);

  // The smallest chunk comes first, and what room is left makes it larger.
  const double least = bytes_for(kShortChunkTokens, kMaxTopK);
  const double share = std::clamp((room - least) / (bytes_for(tokens, routes) - least), 0.0, 1.0);
  return {.tokens = kShortChunkTokens + static_cast<int>(share * (tokens - kShortChunkTokens)),
          .routes = kMaxTopK + static_cast<int>(share * (routes - kMaxTopK))};
}

}  // namespace hostmoe::moe
