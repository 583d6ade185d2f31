// The phases that tell the kernel about an in-place layer's pages.
#include "cpu_backend/moe/call/phases.hpp"

namespace hostmoe::moe {

// A chore is one expert. Each worker asks for down last, so that it can arrive while the others are multiplied.
void run_fetch_tile(const Call& call, const Cut& cut, runtime::TileId id) {
  Pager& pager = *call.computation.pager;
  for (int projection = 0; projection < pager.projections(); ++projection) {
    cut.for_each_chore(id.index, [&](const Chore& chore) { pager.fetch(chore.expert, projection); });
  }
  if (PagePlacer* placer = call.computation.placer) {
    cut.for_each_chore(id.index, [&](const Chore& chore) {
      if (pager.was_read(chore.expert)) placer->forget(chore.expert);
    });
  }
}

void run_cool_tile(const Call& call, const Cut& cut, runtime::TileId id) {
  const Pager& pager = *call.computation.pager;
  cut.for_each_chore(id.index, [&](const Chore& chore) {
    if (pager.was_read(chore.expert)) pager.cool(chore.expert);
  });
}

void run_place_tile(const Call& call, const Cut& cut, runtime::TileId id) {
  cut.for_each_chore(id.index, [&](const Chore& chore) { call.computation.placer->place(chore.expert); });
}

}  // namespace hostmoe::moe
