#include "cpu_backend/runtime/tile_shares.hpp"

#include "topology/shares.hpp"

namespace hostmoe::runtime {

static_assert(topology::kMaxThreads < 1 << 13 && kLongestRun < 1 << 12, "a Deal must have room for them");

TileShares::TileShares(std::span<const topology::Seat> seats) {
  form_teams(seats);
  join_branches();
  counters_ = std::vector<Counters>(branches_.size());
}

// The workers of a large cache form several teams of even size.
void TileShares::form_teams(std::span<const topology::Seat> seats) {
  for (int first = 0, end = 0; first < std::ssize(seats); first = end) {
    const topology::Seat& seat = seats[first];
    while (end < std::ssize(seats) && seats[end].partition == seat.partition &&
           seats[end].cache_domain == seat.cache_domain) {
      ++end;
    }
    if (seat.partition == std::ssize(teams_of_partition_)) teams_of_partition_.push_back({team_count_, 0});
    const int teams = (end - first + kMostInTeam - 1) / kMostInTeam;
    for (int team = 0; team < teams; ++team) {
      branches_.push_back({first + topology::share_start(team, teams, end - first),
                           first + topology::share_start(team + 1, teams, end - first), seat.partition});
      team_of_worker_.resize(branches_.back().end_worker, team_count_++);
    }
    teams_of_partition_.back().count += teams;
  }
}

// Builds the tree level by level. Partitions are joined last, since a line that moves between nodes costs the most.
void TileShares::join_branches() {
  // Reports that arrive together queue for their parent's line, and each level costs one more miss.
  constexpr int kFanIn = 4;
  for (int first = 0, end = team_count_; end - first > 1; end = static_cast<int>(branches_.size())) {
    const bool across_partitions = end - first <= std::ssize(teams_of_partition_);
    for (int children = kFanIn; first < end; ++first, ++children) {
      const Branch child = branches_[first];
      if (children == kFanIn || (!across_partitions && child.partition != branches_.back().partition)) {
        branches_.push_back(child);
        children = 0;
      }
      branches_.back().end_worker = child.end_worker;
      branches_[first].parent = static_cast<int>(branches_.size()) - 1;
    }
  }
}

void TileShares::deal(const Phase& phase, Job& job) {
  Deal next = current();
  ++next.epoch;
  next.runs = phase.runs;
  next.run_length = phase.run_length;
  next.local_only = phase.local_only ? 1 : 0;
  next.for_crew = job.is_for_crew() ? 1 : 0;
  // Each store takes the line away from all who are spinning on it.
  if (published_.job != &job) published_.job = &job;
  published_.deal.store(next);
}

// A worker has a run of its own if the next worker's first run is a later one.
int TileShares::first_run(Deal deal, int worker) const {
  return topology::share_start(worker, static_cast<int>(team_of_worker_.size()), static_cast<int>(deal.runs));
}

int TileShares::team_to_visit(int worker, int visit) const {
  const int own = team_of_worker_[worker];
  if (visit == 0) return own;
  const TeamRange near = teams_of_partition_[branches_[own].partition];
  if (visit < near.count) return near.first + (own - near.first + visit) % near.count;
  return (near.first + near.count + (own + visit) % (teams() - near.count)) % teams();
}

bool TileShares::claim(Deal deal, int team, int worker, TileId& tile) {
  const Branch& branch = branches_[team];
  if (deal.local_only != 0 && branch.partition != branches_[team_of_worker_[worker]].partition) return false;
  const int first = first_run(deal, branch.first_worker);
  const int runs = first_run(deal, branch.end_worker) - first;
  const int nearest = first_run(deal, worker);
  const bool has_own = team == team_of_worker_[worker] && first_run(deal, worker + 1) > nearest;
  const int length = static_cast<int>(deal.run_length);

  for (int step = 0; step < runs; ++step) {
    const bool is_own = has_own && step == 0;
    const int place = ((has_own ? nearest - first : worker) + step) % runs;
    std::atomic<Taken>& word = counters_[team].runs[place];
    for (Taken seen = word.load();;) {
      // This check must follow the load. A later phase's word would otherwise pass for an untouched run.
      if (current().epoch != deal.epoch) return false;
      Taken taken = seen.epoch == deal.epoch ? seen : Taken{deal.epoch, 0, 0};
      const int left = length - static_cast<int>(taken.front + taken.back);
      if (left == 0) break;
      tile.index = (first + place) * length + static_cast<int>(is_own ? taken.front++ : length - 1 - taken.back++);
      tile.next = left > 1 ? std::optional(tile.index + (is_own ? 1 : -1)) : std::nullopt;
      if (word.compare_exchange_weak(seen, taken)) return true;
    }
  }
  return false;
}

// The thread that completes a branch clears its counter before it reports further, so all are zero when the phase ends.
bool TileShares::report(Deal deal, int team, int finished) {
  for (int index = team; index != kNoParent; index = branches_[index].parent) {
    const Branch& branch = branches_[index];
    const int runs = first_run(deal, branch.end_worker) - first_run(deal, branch.first_worker);
    const int tiles = runs * static_cast<int>(deal.run_length);
    if (finished == tiles) continue;
    std::atomic<int>& counter = counters_[index].finished;
    if (counter.fetch_add(finished) + finished != tiles) return false;
    counter.store(0, std::memory_order_relaxed);
    finished = tiles;
  }
  return true;
}

}  // namespace hostmoe::runtime
