// Brings the experts of an in-place layer in from disk, through the page cache.
//
// Left to page faults, an expert would arrive a few pages at a time. So a call first asks the operating system to read
// its experts. But asking takes far longer than a large machine needs to compute an expert that is in memory. So if all
// of a call's experts have been fetched before, it asks only now and then. If it finds that one has been evicted,
// memory is short, and every call asks until that has not happened for a while.
#pragma once

#include <atomic>
#include <vector>

#include "sources/source.hpp"

namespace hostmoe::moe {

class Pager {
 public:
  // The sources are those of the layer's projections, in order, and must outlive the pager.
  explicit Pager(std::vector<const sources::Source*> sources);

  [[nodiscard]] int projections() const { return static_cast<int>(sources_.size()); }

  // Each chunk calls this once, and fetches its experts if this or `is_new` says so for any of them.
  [[nodiscard]] bool begin_chunk();
  [[nodiscard]] bool is_new(int expert) const {
    return states_[expert].load(std::memory_order_relaxed) == State::unseen;
  }

  // Whether the expert's latest fetch had to read it.
  [[nodiscard]] bool was_read(int expert) const {
    return states_[expert].load(std::memory_order_relaxed) == State::was_read;
  }

  [[nodiscard]] bool is_short_of_memory() const { return wary_chunks_.load(std::memory_order_relaxed) > 0; }

  // Starts reading what is missing of one of the expert's matrices. `request` does so for some bytes, and answers
  // as topology::request_pages does.
  template <class Request>
  void fetch(int expert, int projection, Request&& request) {
    bool was_missing = false;
    for (const sources::Extent& extent : sources_[projection]->extents(expert)) was_missing |= request(extent.bytes);
    note_fetch(expert, projection, was_missing);
  }

  // Lets the expert be evicted before others.
  void cool(int expert) const;

  // Takes the expert's pages of a mapped file out of the resident set, and lets them be evicted before others.
  void release(int expert);

 private:
  enum class State : char { unseen, was_present, was_read };

  void note_fetch(int expert, int projection, bool was_missing);

  std::vector<const sources::Source*> sources_;
  std::vector<std::atomic<State>> states_;
  std::vector<std::atomic<bool>> fetched_;  // This has an entry for each matrix of each expert.
  std::atomic<int> wary_chunks_{0};
  std::atomic<unsigned> chunks_{0};
};

}  // namespace hostmoe::moe
