#include "cpu_backend/moe/call/workspace.hpp"

#include <algorithm>
#include <utility>

#include "cpu_backend/moe/schedule/cut.hpp"

namespace hostmoe::moe {
namespace {

std::size_t input_stride(const Computation& computation, const kernels::InputCodec& codec) {
  return ActivationRows::row_stride(codec, computation.outline.first.columns);
}

// Experts in different encodings lie side by side, so a row has room for the largest.
std::size_t intermediate_stride(const Computation& computation) {
  std::size_t stride = 0;
  if (!computation.down) return stride;
  for (const KernelChoice& choice : computation.down->choices) {
    stride = std::max(stride, ActivationRows::row_stride(*choice.input, computation.down->columns));
  }
  return stride;
}

std::size_t panel_stride(const Computation& computation) {
  std::size_t stride = computation.down ? computation.down->scratch_bytes : 0;
  for (const Operator& first : computation.first) stride = std::max(stride, first.scratch_bytes);
  return stride;
}

WorkspaceNeeds needs_with(const Outline& outline, std::size_t input, std::size_t intermediate, std::size_t panel) {
  constexpr std::size_t kSortedRouteBytes = sizeof(Route) + 3 * sizeof(int);
  constexpr std::size_t kExpertBytes = 4 * sizeof(int) * (kMostSections + 2);  // These are its tallies and its entry.
  constexpr std::size_t kThreadBytes =
      sizeof(TileScratch) + kFragmentBytesPerWorker + kMeetingsPerWorker * kCacheLineBytes;
  return {.token = input,
          .route = intermediate + kSortedRouteBytes,
          .thread = kThreadBytes + kShortChunkTokens * input + panel,
          .other = kExpertBytes * outline.experts + kCacheLineBytes * outline.down.rows / kernels::kPanelRows};
}

}  // namespace

WorkspaceNeeds workspace_needs(const Computation& computation) {
  std::size_t input = 0;
  for (const kernels::InputCodec* codec : computation.input_codecs) input += input_stride(computation, *codec);
  return needs_with(computation.outline, input, intermediate_stride(computation), panel_stride(computation));
}

WorkspaceNeeds workspace_needs(const Outline& outline) {
  return needs_with(outline, sizeof(float) * outline.first.columns, sizeof(float) * outline.down.columns, 0);
}

WorkspaceLayout lay_out_workspace(const Computation& computation, int threads) {
  const Outline& outline = computation.outline;
  WorkspaceLayout layout{.intermediate_stride = intermediate_stride(computation),
                         .panel_stride = panel_stride(computation),
                         .bytes = outline.workers * kFragmentBytesPerWorker,
                         .threads = threads};
  const auto append = [&](std::size_t bytes) { return std::exchange(layout.bytes, layout.bytes + bytes); };

  const int input_rows = std::max(outline.most_chunk_tokens, threads * kShortChunkTokens);
  for (const kernels::InputCodec* codec : computation.input_codecs) {
    layout.inputs.push_back(append(input_rows * input_stride(computation, *codec)));
  }
  const int sums = sums_within_tiles(outline, outline.workers) ? outline.most_chunk_tokens : outline.most_chunk_routes;
  layout.down_sums = append(sizeof(float) * sums * round_up(outline.down.rows, kernels::kPanelRows));
  layout.intermediates = append(outline.most_chunk_routes * layout.intermediate_stride);
  layout.panels = append(threads * layout.panel_stride);
  return layout;
}

void Workspace::reserve_for(const Computation& computation) {
  const auto grow = [&](topology::Pages& pages, std::size_t bytes) {
    if (pages.size() < bytes) pages = topology::Pages(bytes, page_size_);
  };
  const Outline& outline = computation.outline;
  routing_.reserve(outline.experts, outline.most_chunk_routes);
  // The meetings of down follow those of the fragments, and are numbered by their first panel.
  meetings_.reserve(kMeetingsPerWorker * outline.workers + divide_up(outline.down.rows, kernels::kPanelRows));
  grow(scratch_, computation.layout.threads * sizeof(TileScratch));
  grow(arrays_, computation.layout.bytes);
  bytes_.store(routing_.bytes() + meetings_.bytes() + scratch_.size() + arrays_.size());
}

ActivationRows Workspace::inputs(const Computation& computation, const kernels::InputCodec& codec) const {
  const auto index = std::ranges::find(computation.input_codecs, &codec) - computation.input_codecs.begin();
  return {arrays_.data() + computation.layout.inputs[index], codec, input_stride(computation, codec)};
}

ActivationRows Workspace::intermediates(const Computation& computation, int expert_routes) const {
  return {arrays_.data() + computation.layout.intermediates, *computation.down->first_choice(expert_routes)->input,
          computation.layout.intermediate_stride};
}

}  // namespace hostmoe::moe
