#include "cpu_backend/moe/call/workspace.hpp"

#include <algorithm>

namespace hostmoe::moe {
namespace {

void grow(topology::Pages& pages, std::size_t bytes) {
  if (pages.size() < bytes) pages = topology::Pages(bytes);
}

// Groups in different encodings lie side by side, so a row has room for the largest.
std::size_t intermediate_stride(const Operator& down) {
  std::size_t stride = 0;
  for (const KernelChoice& choice : down.choices) {
    stride = std::max(stride, ActivationRows::row_stride(*choice.input, down.columns));
  }
  return stride;
}

std::size_t input_stride(const Computation& computation, const kernels::InputCodec& codec) {
  return ActivationRows::row_stride(codec, computation.outline.first.columns);
}

}  // namespace

void Workspace::reserve_for(const Computation& computation, int threads) {
  routing_.reserve(computation.outline.experts);
  fragment_sums_.reserve(computation.outline.workers());
  grow(scratch_, threads * sizeof(TileScratch));

  inputs_.resize(std::max(inputs_.size(), computation.input_codecs.size()));
  for (std::size_t i = 0; const kernels::InputCodec* codec : computation.input_codecs) {
    grow(inputs_[i++], computation.outline.most_chunk_tokens * input_stride(computation, *codec));
  }
  std::size_t panel_stride = panel_stride_;
  for (const Operator& first : computation.first) panel_stride = std::max(panel_stride, first.scratch_bytes);
  if (computation.down) {
    grow(intermediates_, kMaxChunkRoutes * intermediate_stride(*computation.down));
    panel_stride = std::max(panel_stride, computation.down->scratch_bytes);
  }
  grow(panels_, threads * panel_stride);
  panel_stride_ = panel_stride;

  std::size_t bytes =
      routing_.bytes() + fragment_sums_.bytes() + intermediates_.size() + scratch_.size() + panels_.size();
  for (const topology::Pages& pages : inputs_) bytes += pages.size();
  bytes_.store(bytes);
}

ActivationRows Workspace::inputs(const Computation& computation, const kernels::InputCodec& codec) const {
  const auto index = std::ranges::find(computation.input_codecs, &codec) - computation.input_codecs.begin();
  return {inputs_[index].data(), codec, input_stride(computation, codec)};
}

ActivationRows Workspace::intermediates(const Operator& down, int group_tokens) const {
  return {intermediates_.data(), *down.first_choice(group_tokens)->input, intermediate_stride(down)};
}

}  // namespace hostmoe::moe
