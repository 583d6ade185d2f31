// The phases that tell the kernel about an in-place layer's pages.
#include "topology/paging.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "cpu_backend/moe/call/phases.hpp"

namespace hostmoe::moe {
namespace {

// Asks for one tile's pages in steps, between which the call can be cancelled or overtaken.
//
// A request blocks while the disk's queue is full, and so does a product whose weights are at the far end of it. So a
// background call keeps only a few steps in the queue, and waits for the oldest of them, which is the next to arrive.
class PacedReads {
 public:
  PacedReads(const runtime::Job& job, int thread) : job_(job), thread_(thread) {}

  bool operator()(std::span<const std::byte> bytes) {
    const std::size_t step_bytes = job_.is_background() ? kBackgroundStepBytes : kStepsUnderWay * kBackgroundStepBytes;
    bool was_missing = false;
    for (std::size_t at = 0; at < bytes.size(); at += step_bytes) {
      const std::span<const std::byte> step = bytes.subspan(at, std::min(step_bytes, bytes.size() - at));
      job_.between_steps(thread_);
      was_missing |= topology::request_pages(step);
      if (job_.is_background()) await_oldest(step);
    }
    return was_missing;
  }

  void finish() {
    for (std::size_t step = 0; job_.is_background() && step < kStepsUnderWay; ++step) {
      job_.between_steps(thread_);
      await_oldest({});
    }
  }

 private:
  // An SSD takes 0.05 to 0.5 ms for so many.
  static constexpr std::size_t kBackgroundStepBytes = std::size_t{256} << 10;
  static constexpr std::size_t kStepsUnderWay = 16;

  void await_oldest(std::span<const std::byte> newest) {
    topology::await_pages(std::exchange(under_way_[steps_++ % kStepsUnderWay], newest));
  }

  const runtime::Job& job_;
  int thread_;
  std::array<std::span<const std::byte>, kStepsUnderWay> under_way_;
  std::size_t steps_ = 0;
};

}  // namespace

// A chore is one expert. Each worker asks for down last, so that it can arrive while the others are multiplied.
void run_fetch_tile(const Call& call, const Cut& cut, runtime::TileId id) {
  Pager& pager = *call.computation.weights->pager();
  PacedReads reads(call.job, id.thread);
  for (int projection = 0; projection < pager.projections(); ++projection) {
    cut.for_each_chore(id.index, [&](const Chore& chore) { pager.fetch(chore.expert, projection, reads); });
  }
  reads.finish();
  if (PagePlacer* placer = call.computation.weights->placer()) {
    cut.for_each_chore(id.index, [&](const Chore& chore) {
      if (pager.was_read(chore.expert)) placer->forget(chore.expert);
    });
  }
}

void run_cool_tile(const Call& call, const Cut& cut, runtime::TileId id) {
  const Pager& pager = *call.computation.weights->pager();
  cut.for_each_chore(id.index, [&](const Chore& chore) {
    call.job.between_steps(id.thread);
    if (pager.was_read(chore.expert)) pager.cool(chore.expert);
  });
}

void run_place_tile(const Call& call, const Cut& cut, runtime::TileId id) {
  cut.for_each_chore(id.index, [&](const Chore& chore) {
    call.job.between_steps(id.thread);
    call.computation.weights->placer()->place(chore.expert);
  });
}

}  // namespace hostmoe::moe
