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

// A core's prefetcher runs on past the end of what it writes, and would take lines away from the next thread. So a page
// lies between two threads' panels.
std::size_t panel_stride(const Computation& computation) {
  constexpr std::size_t kPageBytes = 4096;
  std::size_t stride = computation.down ? computation.down->scratch_bytes() : 0;
  for (const Operator& first : computation.first) stride = std::max(stride, first.scratch_bytes());
  return stride == 0 ? 0 : round_up(stride, kPageBytes) + kPageBytes;
}

WorkspaceNeeds needs_with(const Outline& outline, std::size_t input, std::size_t intermediate, std::size_t panel) {
  return {.token = input,
          .route = intermediate + Routing::kRouteBytes,
          .thread = kFragmentBytesPerWorker + kShortChunkTokens * input + panel,
          .other = Routing::bytes_for(outline.experts, 1)};
}

// A waiting caller works beside the workers.
int threads_of(const Outline& outline) { return outline.workers + 1; }

// The meetings of down follow those of the fragments, and are numbered by their first panel.
std::size_t meetings_of(const Outline& outline) {
  return kMeetingsPerWorker * outline.workers + divide_up(outline.down.rows, kernels::kPanelRows);
}

// These keep their contents from call to call, and so lie apart from the arrays.
std::size_t lasting_bytes(const Outline& outline) {
  return threads_of(outline) * sizeof(TileScratch) + Meetings::bytes_for(meetings_of(outline));
}

std::size_t left_of(std::size_t whole, std::size_t part) { return whole - std::min(whole, part); }

WorkspaceLayout lay_out(const Computation& computation, std::size_t room) {
  const Outline& outline = computation.outline;
  const ChunkLimits limits = chunk_limits(outline, computation.needs, room);
  WorkspaceLayout layout{.limits = limits,
                         .experts = outline.experts,
                         .intermediate_stride = intermediate_stride(computation),
                         .panel_stride = panel_stride(computation),
                         .bytes = outline.workers * kFragmentBytesPerWorker};
  const auto append = [&](std::size_t bytes) { return std::exchange(layout.bytes, layout.bytes + bytes); };

  layout.routing = append(Routing::bytes_for(outline.experts, limits.routes));
  const int input_rows = std::max(limits.tokens, threads_of(outline) * kShortChunkTokens);
  for (std::size_t index = 0; const kernels::InputCodec* codec : computation.input_codecs) {
    layout.inputs.at(index++) = append(input_rows * input_stride(computation, *codec));
  }
  const int sums = sums_within_tiles(outline, outline.workers) ? limits.tokens : limits.routes;
  layout.down_sums = append(sizeof(float) * sums * round_up(outline.down.rows, kernels::kPanelRows));
  layout.intermediates = append(limits.routes * layout.intermediate_stride);
  layout.panels = append(threads_of(outline) * layout.panel_stride);
  return layout;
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

std::size_t workspace_limit_in_bytes(std::size_t option) {
  constexpr std::size_t kDefaultLimit = std::size_t{900} << 20;  // It is a round figure below a gigabyte.
  return option != 0 ? option : kDefaultLimit;
}

ChunkLimits chunk_limits_within(const Outline& outline, const WorkspaceNeeds& needs, std::size_t limit) {
  return chunk_limits(outline, needs, left_of(limit, lasting_bytes(outline)));
}

std::size_t workspace_bytes_within(const Computation& computation, std::size_t limit) {
  const std::size_t lasting = lasting_bytes(computation.outline);
  return lasting + lay_out(computation, left_of(limit, lasting)).bytes;
}

// The limit only falls and the lasting parts only grow, so no later call of this layer lays out more than is mapped
// here.
void Workspace::reserve_for(const Computation& computation) {
  const auto grow = [&](topology::Pages& pages, std::size_t bytes) {
    if (pages.size() >= bytes) return;
    pages = topology::Pages(bytes, page_size_);
    layout_ = {};
  };
  meetings_.reserve(meetings_of(computation.outline));
  grow(scratch_, threads_of(computation.outline) * sizeof(TileScratch));
  limit_ = std::min(limit_, computation.workspace_limit);
  grow(arrays_, lay_out(computation, room_within(limit_)).bytes);
  least_room_ = std::max(least_room_, lay_out(computation, 0).bytes);
  keep_to(present_room());
}

std::size_t Workspace::room_within(std::size_t limit) const {
  return left_of(limit, meetings_.bytes() + scratch_.size());
}

void Workspace::keep_to(std::size_t room) {
  const std::size_t reach = std::min(arrays_.size(), std::max(room, least_room_));
  if (room < room_) arrays_.discard_from(reach);
  room_ = room;
  bytes_.store(meetings_.bytes() + scratch_.size() + reach);
}

// Layers mostly have the same layout, and then nothing is written to the cache lines that all workers hold.
void Workspace::lay_out_for(const Computation& computation) {
  if (const std::size_t room = present_room(); room != room_) keep_to(room);
  const WorkspaceLayout layout = lay_out(computation, room_);
  if (layout == layout_) return;
  layout_ = layout;
  routing_.use(arrays_.data() + layout.routing, layout.experts, layout.limits.routes);
}

ActivationRows Workspace::inputs(const Computation& computation, const kernels::InputCodec& codec) const {
  const auto index = std::ranges::find(computation.input_codecs, &codec) - computation.input_codecs.begin();
  return {arrays_.data() + layout_.inputs[index], codec, input_stride(computation, codec)};
}

ActivationRows Workspace::intermediates(const Computation& computation, int expert_routes) const {
  return {arrays_.data() + layout_.intermediates, *computation.down->first_choice(expert_routes)->input,
          layout_.intermediate_stride};
}

}  // namespace hostmoe::moe
