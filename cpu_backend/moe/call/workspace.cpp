#include "cpu_backend/moe/call/workspace.hpp"

#include <algorithm>
#include <utility>

#include "cpu_backend/moe/schedule/cut.hpp"

namespace hostmoe::moe {
namespace {

std::size_t input_stride(const Computation& computation, const kernels::InputCodec& codec) {
  return ActivationRows::row_stride(codec, computation.outline.first.columns);
}

}  // namespace

WorkspaceLayout lay_out_workspace(const Computation& computation, int threads) {
  const Outline& outline = computation.outline;
  WorkspaceLayout layout{.bytes = outline.workers * kFragmentBytesPerWorker};
  const auto append = [&](std::size_t bytes) { return std::exchange(layout.bytes, layout.bytes + bytes); };

  const int input_rows = std::max(outline.most_chunk_tokens, threads * kShortChunkTokens);
  for (const kernels::InputCodec* codec : computation.input_codecs) {
    layout.inputs.push_back(append(input_rows * input_stride(computation, *codec)));
  }
  for (const Operator& first : computation.first)
    layout.panel_stride = std::max(layout.panel_stride, first.scratch_bytes);
  if (const auto& down = computation.down) {
    // Experts in different encodings lie side by side, so a row has room for the largest.
    for (const KernelChoice& choice : down->choices) {
      layout.intermediate_stride =
          std::max(layout.intermediate_stride, ActivationRows::row_stride(*choice.input, down->columns));
    }
    const int rows =
        sums_within_tiles(outline, outline.workers) ? outline.most_chunk_tokens : outline.most_chunk_routes;
    layout.down_sums = append(sizeof(float) * rows * outline.down.split.back().end());
    layout.intermediates = append(outline.most_chunk_routes * layout.intermediate_stride);
    layout.panel_stride = std::max(layout.panel_stride, down->scratch_bytes);
  }
  layout.panels = append(threads * layout.panel_stride);
  return layout;
}

void Workspace::reserve_for(const Computation& computation, int threads) {
  const auto grow = [&](topology::Pages& pages, std::size_t bytes) {
    if (pages.size() < bytes) pages = topology::Pages(bytes, page_size_);
  };
  const Outline& outline = computation.outline;
  routing_.reserve(outline.experts, outline.most_chunk_routes);
  // The meetings of down follow those of the fragments, and are numbered by their first panel.
  meetings_.reserve(kMeetingsPerWorker * outline.workers + divide_up(outline.down.rows, kernels::kPanelRows));
  grow(scratch_, threads * sizeof(TileScratch));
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
