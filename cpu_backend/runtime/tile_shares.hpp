// Deals a phase's tiles out, and counts them back in.
//
// Each worker gets a run of consecutive tiles, so it knows which weights to prefetch. When its run is done it takes
// single tiles from the far end of other runs. Neighbouring workers form a team, whose runs share a cache line. So
// dealing and searching touch one line for each team, and no line is written by all workers.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <span>
#include <vector>

#include "cpu_backend/runtime/job.hpp"
#include "cpu_backend/runtime/wait_point.hpp"
#include "topology/shares.hpp"

namespace hostmoe::runtime {

class TileShares {
 public:
  // Workers are numbered from the first partition's to the last one's.
  explicit TileShares(std::span<const topology::Partition> partitions);

  // The previous phase must have ended. The new one cannot end before report_dealt, even if all its tiles have.
  void deal(const Phase& phase);

  [[nodiscard]] int teams() const { return static_cast<int>(teams_.size()); }

  // A worker visits its own team first, then the other teams of its partition, and then the rest.
  [[nodiscard]] int team_to_visit(int worker, int visit) const;

  // Takes one of the team's tiles, and sets every field of `tile` but the thread. Returns false if the team has none
  // left that this worker may take.
  bool claim(int team, int worker, TileId& tile);

  // Both return whether they ended the phase, in which case the calling thread must start the next.
  bool report(int team, int finished) {
    return counters_[team].unfinished.fetch_sub(finished) == finished && end_one();
  }
  bool report_dealt() { return end_one(); }

 private:
  // Eight runs fill a cache line, and eight cores share an L3 cache on an EPYC.
  static constexpr int kTeamSize = 8;

  struct Team {
    int partition;
    int first_rank;  // A rank is a worker's number within its partition.
    int size;
    int partition_workers;
    int partition_first_team;
    int partition_teams;
  };

  struct Member {
    int team;
    int place;
  };

  // A run is one atomic word, so that a claim can never mix the values of two phases.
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
  std::vector<Member> members_;  // This has an entry for each worker.
  std::vector<Counters> counters_;
  alignas(kContendedAlignment) std::atomic<int> unfinished_teams_{0};
};

}  // namespace hostmoe::runtime
