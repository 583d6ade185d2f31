#include "cpu_backend/moe/paging/pager.hpp"

#include <utility>

#include "topology/paging.hpp"

namespace hostmoe::moe {

Pager::Pager(std::vector<const sources::Source*> sources)
    : sources_(std::move(sources)), states_(sources_.front()->experts), fetched_(states_.size() * sources_.size()) {}

bool Pager::begin_chunk() {
  // A call that asks takes up to a third longer, so this costs 1%. It is prime, to fall on every phase of a pattern.
  constexpr unsigned kChunksBetweenChecks = 31;
  const bool is_wary = is_short_of_memory();
  if (is_wary) wary_chunks_.fetch_sub(1, std::memory_order_relaxed);
  return (chunks_.fetch_add(1, std::memory_order_relaxed) + 1) % kChunksBetweenChecks == 0 || is_wary;
}

void Pager::note_fetch(int expert, int projection, bool was_missing) {
  // One miss in so many calls costs more than asking in all of them does.
  constexpr int kWaryChunks = 256;
  const bool was_fetched = fetched_[std::size_t{1} * expert * sources_.size() + projection].exchange(true);
  if (was_missing && was_fetched) wary_chunks_.store(kWaryChunks, std::memory_order_relaxed);
  // The last projection stands for the expert, since an earlier one may share its bytes with another.
  if (projection + 1 == projections())
    states_[expert].store(was_missing ? State::was_read : State::was_present, std::memory_order_relaxed);
}

void Pager::cool(int expert) const {
  for (const sources::Source* source : sources_) {
    for (const sources::Extent& extent : source->extents(expert)) topology::cool_pages(extent.bytes);
  }
}

void Pager::release(int expert) {
  cool(expert);
  for (std::size_t projection = 0; projection < sources_.size(); ++projection) {
    sources_[projection]->release(expert);
    fetched_[expert * sources_.size() + projection].store(false);
  }
  states_[expert].store(State::unseen, std::memory_order_relaxed);
}

}  // namespace hostmoe::moe
