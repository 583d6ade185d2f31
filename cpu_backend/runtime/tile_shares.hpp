// Deals a phase's tiles out, and counts them back in. The Spin model checker has its protocol as tile_shares.pml.
//
// Dealing is one store, whatever the number of workers: each of them works out its own run of consecutive tiles from
// that word. When its run is done it takes single tiles from the far end of other runs. Workers that share an L3 cache
// form a team, whose runs share a cache line. Finished tiles are counted up a tree, so no line has many writers.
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

// A queue numbers its phases, so that a worker can tell whether there are new tiles. The number may wrap around.
using Epoch = std::uint64_t;

// A phase as the workers see it. It is one atomic word, so that nobody can mix the values of two phases.
struct alignas(8) Deal {
  Epoch epoch : 37;
  std::uint64_t runs : 13;
  std::uint64_t run_length : 12;
  std::uint64_t local_only : 1;
  std::uint64_t for_crew : 1;
};

class TileShares {
 public:
  explicit TileShares(std::span<const topology::Seat> seats);

  // The previous phase must have ended, and the new one must have tiles.
  void deal(const Phase& phase, Job& job);
  [[nodiscard]] Deal current() const { return published_.deal.load(); }

  // Only a thread that holds a tile or has ended the phase may ask, since no other can be dealt without it.
  [[nodiscard]] Job& job() const { return *published_.job; }

  [[nodiscard]] int teams() const { return team_count_; }

  // Visit 0 is to the worker's own team. The other teams of its partition follow, and then the rest.
  [[nodiscard]] int team_to_visit(int worker, int visit) const;

  // Takes one of the team's tiles, and sets every field of `tile` but the thread. Returns false if the team has none
  // left that this worker may take, or if that deal is over.
  bool claim(Deal deal, int team, int worker, TileId& tile);

  // Returns whether these were the phase's last tiles, in which case the calling thread must start the next phase.
  bool report(Deal deal, int team, int finished);

 private:
  static constexpr int kMostInTeam = 8;  // So many runs fill a cache line.
  static constexpr int kNoParent = -1;

  // Consecutive workers: a team, or several branches. The teams come first.
  struct Branch {
    int first_worker;
    int end_worker;
    int partition;
    int parent = kNoParent;
  };

  // How many tiles have been taken from each end of a run. One with another epoch is untouched, so nobody has to reset
  // the runs between phases.
  struct alignas(8) Taken {
    std::uint64_t epoch : 40;
    std::uint64_t front : 12;
    std::uint64_t back : 12;
  };

  struct alignas(kContendedAlignment) Counters {
    std::array<std::atomic<Taken>, kMostInTeam> runs{};  // Only teams use these.
    std::atomic<int> finished{0};
  };

  struct alignas(kContendedAlignment) Published {
    std::atomic<Deal> deal{};
    Job* job = nullptr;
  };

  struct TeamRange {
    int first;
    int count;
  };

  void form_teams(std::span<const topology::Seat> seats);
  void join_branches();
  [[nodiscard]] int first_run(Deal deal, int worker) const;

  std::vector<Branch> branches_;
  int team_count_ = 0;
  std::vector<int> team_of_worker_;
  std::vector<TeamRange> teams_of_partition_;
  std::vector<Counters> counters_;  // This has an entry for each branch.
  Published published_;
};

}  // namespace hostmoe::runtime
