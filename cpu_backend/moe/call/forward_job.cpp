#include "cpu_backend/moe/call/forward_job.hpp"

#include <algorithm>

#include "cpu_backend/moe/call/prefetch.hpp"

namespace hostmoe::moe {

// The job starts as if at the end of an empty chunk.
ForwardJob::ForwardJob(Workspace& workspace, const Computation& computation, const Batch& batch, CallOptions options,
                       const Residency::View* view)
    : Job(batch.background),
      call_{*this, computation, *computation.kernels, workspace, batch, options, {.top_k = batch.top_k}},
      phases_begun_(computation.outline.phases.size()) {
  if (call_.writes_slots()) call_.batch.router_weights = {};
  view != nullptr ? view_.emplace(*view) : view_.emplace(computation.weights->residency());
}

void ForwardJob::end(const Job& queued, const std::exception_ptr& error) noexcept {
  view_.reset();
  // Only a job that has begun may touch the workspace, and only it can have left meetings incomplete.
  if (error && call_.chunk_number != 0) call_.workspace.meetings().clear();
  const auto nanoseconds = [](std::chrono::nanoseconds span) { return static_cast<std::uint64_t>(span.count()); };
  const bool is_own_call = !call_.options.filter.keep_lightest;
  const runtime::Clock::time_point now = runtime::Clock::now();
  Counters counters{.calls = is_own_call ? 1U : 0U,
                    .tokens = is_own_call ? static_cast<std::uint64_t>(call_.batch.tokens) : 0,
                    .bytes_read = experts_read_ * call_.computation.expert_bytes,
                    .queued_ns = nanoseconds(queued.started_at() - queued.accepted_at()),
                    .computing_ns = nanoseconds(now - queued.started_at())};
  if (target() != nullptr && call_.chunk_number != 0) {
    target()->coordinator->end_call(
        *target(),
        {error != nullptr, !call_.writes_slots(), call_.chunk, call_.batch.skipped_experts, queued.started_at(), now},
        counters);
  }
  call_.computation.meter->add(load(), counters);
}

// Reading the weights limits a call as long as its experts get few tokens each, however many sequences or guessed
// tokens it has. The CPU's share of a long prompt can look like that too, if a GPU has taken the experts that are in
// demand. The second condition tells it by the size of its batch.
Load ForwardJob::load() const {
  const bool is_bound_by_reading = routes_computed_ <= kReadingWork * experts_read_;
  const bool is_small =
      call_.batch.tokens * call_.batch.top_k <= std::int64_t{kReadingWork} * call_.computation.outline.experts;
  return is_bound_by_reading && is_small ? Load::decoding : Load::prompt;
}

runtime::Trace::Subject ForwardJob::subject() const {
  const std::shared_ptr<const LayerName>& name = call_.computation.meter->name();
  return {{name, &name->text}, call_.batch.tokens};
}

// This is a worker's share of the whole call, which is several tiles. Reading an expert takes about as long as
// multiplying it by four tokens.
std::chrono::nanoseconds ForwardJob::longest_tile() const {
  using Seconds = std::chrono::duration<double>;
  constexpr double kBytesPerSecond = 16e9;
  constexpr Seconds kForTheDisk{0.05};
  const Computation& computation = call_.computation;
  const double routes = static_cast<double>(call_.batch.tokens) * call_.batch.top_k;
  const double reads = std::min<double>(routes, computation.outline.experts) + routes / 4;
  Seconds share(reads * static_cast<double>(computation.expert_bytes) / kBytesPerSecond / computation.outline.workers);
  if (computation.weights->pager() != nullptr) share += kForTheDisk;
  return std::chrono::ceil<std::chrono::nanoseconds>(std::min<Seconds>(share, std::chrono::years(1)));
}

bool ForwardJob::next_phase(runtime::Phase& phase) {
  const std::vector<PhaseKind>& kinds = call_.computation.outline.phases;
  while (phases_begun_ < kinds.size() || begin_next_chunk()) {
    if (begin_phase(kinds[phases_begun_++], phase)) return true;
  }
  return false;
}

// Only a check that follows a chunk's last read can vouch for what it has read.
bool ForwardJob::begin_next_chunk() {
  if (call_.computation.weights->is_in_place()) check_files();
  if (call_.chunk.first_token + call_.chunk.tokens == call_.batch.tokens) return false;
  if (call_.chunk_number == 0) {
    if (is_background()) call_.workspace.reserve_for(call_.computation);
    call_.workspace.lay_out_for(call_.computation);
  }
  call_.chunk = call_.chunk.next(call_.batch.tokens, call_.computation.outline, call_.workspace.limits());
  call_.chunk.is_background = is_background();
  call_.chunk_number = call_.workspace.number_chunk();
  if (call_.chunk.first_token == 0 && target() != nullptr) take_briefing();
  Routing& routing = call_.workspace.routing();
  routing.begin(call_.batch, call_.chunk, *view_, call_.options.filter, call_.computation.router_has_further_ids);
  if (call_.chunk.is_short) routing.sort_at_once(call_.kernels);
  if (call_.chunk.is_short && call_.writes_slots()) clear_unused_slots(call_, 0);
  phases_begun_ = 0;
  return true;
}

void ForwardJob::take_briefing() {
  using Kind = ahead::Coordinator::CallKind;
  const bool decodes = call_.chunk.is_short && call_.chunk.tokens == call_.batch.tokens;
  const Kind kind = call_.options.filter.keep_lightest ? Kind::deferred : decodes ? Kind::decoding : Kind::prompt;
  call_.briefing = target()->coordinator->begin_call(*target(), kind);
}

// Zones cost some evenness, so only a call that was read ahead is cut by them.
const Outline& ForwardJob::outline_for(PhaseKind kind) const {
  const Computation& computation = call_.computation;
  if (!call_.briefing.was_read_ahead || !has_products(kind) || call_.routes > kMostZonedRoutes)
    return computation.outline;
  const auto keeps_bits = [&](const Operator& matrix) {
    return std::ranges::all_of(call_.chunk.experts,
                               [&](const auto& each) { return matrix.is_builtin_for(each.count); });
  };
  const bool is_zoned =
      kind == PhaseKind::down ? keeps_bits(*computation.down) : std::ranges::all_of(computation.first, keeps_bits);
  return is_zoned ? target()->zones.outline : computation.outline;
}

void ForwardJob::check_files() const {
  call_.computation.weights->files().check(call_.chunk.experts, &ExpertRoutes::expert);
}

// This is all the serial work between two phases. It returns whether the phase has any tile.
bool ForwardJob::begin_phase(PhaseKind kind, runtime::Phase& phase) {
  Routing& routing = call_.workspace.routing();
  if (kind == PhaseKind::sum && call_.writes_slots()) return false;
  if (kind == PhaseKind::prepare && call_.chunk.sections() > 1) routing.add_up();
  if (kind == PhaseKind::fetch || kind == PhaseKind::gate_up || kind == PhaseKind::multiply) {
    call_.chunk.experts = routing.experts();
    call_.routes = call_.chunk.routes();
  }
  if (kind == PhaseKind::gate_up || kind == PhaseKind::multiply) {
    experts_read_ += call_.chunk.experts.size();
    routes_computed_ += call_.routes;
  }
  if (kind == PhaseKind::fetch) decide_paging();
  if (kind == PhaseKind::place) decide_placing();
  if (call_.chunk.fetches && (kind == PhaseKind::gate_up || kind == PhaseKind::multiply)) {
    // The experts that are on their way from the disk come last. Down must have them in order again.
    call_.chunk.experts = routing.experts_with_late_last(
        [&](int expert) { return call_.computation.weights->pager()->was_read(expert); });
  } else if (call_.chunk.fetches && kind == PhaseKind::down) {
    call_.chunk.experts = routing.experts();
  }
  const Cut cut(kind, outline_for(kind), call_.chunk);
  if (cut.runs() == 0 && kind == PhaseKind::gate_up) keep_inputs(call_);
  if (cut.runs() == 0) return false;
  cut_ = cut;
  phase = {.runs = cut.runs(), .run_length = cut.run_length(), .name = kPhaseNames[static_cast<int>(kind)].data()};
  return true;
}

// A prompt uses nearly every expert once, which says nothing about those that decoding will need.
void ForwardJob::decide_paging() {
  constexpr int kPromptTokens = 32;
  Pager& pager = *call_.computation.weights->pager();
  Chunk& chunk = call_.chunk;
  chunk.fetches = pager.begin_chunk() || std::ranges::any_of(chunk.experts, [&](const ExpertRoutes& routes) {
                    return pager.is_new(routes.expert);
                  });
  if (chunk.fetches) check_files();  // It would be a waste to read from a file that has changed.
  chunk.cools = chunk.fetches && chunk.tokens >= kPromptTokens && pager.is_short_of_memory();
}

// When memory is short, pages may be evicted again before moving them has paid.
void ForwardJob::decide_placing() {
  const PagePlacer& placer = *call_.computation.weights->placer();
  call_.chunk.places = !call_.computation.weights->pager()->is_short_of_memory() &&
                       std::ranges::any_of(call_.chunk.experts, [&](const ExpertRoutes& routes) {
                         return !placer.is_placed(routes.expert);
                       });
}

void ForwardJob::run_tile(runtime::TileId id) {
  prefetch(this);
  if (call_.chunk.is_short) call_.workspace.routing().prefetch_routes(call_.chunk);
  switch (cut_->kind()) {
    case PhaseKind::count: return run_count_tile(call_, *cut_, id);
    case PhaseKind::prepare: return run_prepare_tile(call_, *cut_, id);
    case PhaseKind::fetch: return run_fetch_tile(call_, *cut_, id);
    case PhaseKind::cool: return run_cool_tile(call_, *cut_, id);
    case PhaseKind::place: return run_place_tile(call_, *cut_, id);
    case PhaseKind::gate_up: return run_gate_up_tile(call_, *cut_, id);
    case PhaseKind::multiply: return run_multiply_tile(call_, *cut_, id);
    case PhaseKind::down: return run_down_tile(call_, *cut_, id);
    case PhaseKind::sum: return run_sum_tile(call_, *cut_, id);
  }
}

}  // namespace hostmoe::moe
