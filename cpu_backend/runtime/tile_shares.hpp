// Deals a phase's tiles out, and counts them back in.
//
// Each worker gets a run of consecutive tiles, so it knows which weights to prefetch. When that is done it takes single
// tiles from the far end of other runs. The counters of a team of neighbouring workers share a cache line: dealing and
// searching touch one line for each team, and none is written by all workers.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <span>
#include <vector>

#include "cpu_backend/runtime/job.hpp"
#include "cpu_backend/runtime/wait_point.hpp"
#include "topology/placement.hpp"

namespace hostmoe::runtime {

// Where the run of a partition's worker begins. That of the next worker is its end.
constexpr int first_tile_of(int rank, int workers, int tiles) {
  return static_cast<int>((std::int64_t{tiles} * rank + workers - 1) / workers);
}

class TileShares {
 public:
  // Workers are numbered through the partitions.
  explicit TileShares(std::span<const topology::Partition> partitions);

  // Only once the last phase has ended. This one cannot end before report_dealt.
  void deal(const Phase& phase);

  [[nodiscard]] int teams() const { return static_cast<int>(teams_.size()); }

  // First its own, then the others of its partition, then the rest.
  [[nodiscard]] int team_to_visit(int worker, int visit) const;

  // Sets all of the tile but its thread, unless the team has none left that this worker may take.
  bool claim(int team, int worker, TileId& tile);

  // Both return whether they ended the phase.
  bool report(int team, int finished) {
    return counters_[team].unfinished.fetch_sub(finished) == finished && end_one();
  }
  bool report_dealt() { return end_one(); }

 private:
  static constexpr int kTeamSize = 8;  // runs in a cache line, and cores on one L3 of an EPYC

  struct Team {
    int partition;
    int first_rank;  // within the partition
    int size;
    int partition_workers;
    int first_team;  // of the partition
    int partition_teams;
  };

  struct Member {
    int team;
    int place;
  };

  // One word, so that a claim can never mix up two phases.
  struct alignas(8) Run {
    std::uint32_t begin : 31;
    std::uint32_t local_only : 1;
    std::uint32_t end;
  };

  struct alignas(kContendedAlignment) Counters {
    std::array<std::atomic<Run>, kTeamSize> runs{};
    std::atomic<int> unfinished{0};
  };

  bool end_one() { return unfinished_teams_.fetch_sub(1) == 1; }

  std::vector<Team> teams_;
  std::vector<Member> members_;  // for each worker
  std::vector<Counters> counters_;
  alignas(kContendedAlignment) std::atomic<int> unfinished_teams_{0};
};

}  // namespace hostmoe::runtime
