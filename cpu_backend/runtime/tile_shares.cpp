#include "cpu_backend/runtime/tile_shares.hpp"

#include <algorithm>

namespace hostmoe::runtime {

TileShares::TileShares(std::span<const topology::Partition> partitions) {
  for (int partition = 0; partition < std::ssize(partitions); ++partition) {
    const int workers = partitions[partition].workers;
    const int first_team = teams();
    for (int rank = 0; rank < workers; ++rank) {
      if (rank % kTeamSize == 0) {
        teams_.push_back({partition, rank, std::min(kTeamSize, workers - rank), workers, first_team,
                          (workers + kTeamSize - 1) / kTeamSize});
      }
      members_.push_back({teams() - 1, rank % kTeamSize});
    }
  }
  counters_ = std::vector<Counters>(teams_.size());
}

// The stores are only releases, so that the cache misses on the teams' lines overlap. The increment of the epoch that
// follows is sequentially consistent, which is what waiting threads need.
void TileShares::deal(const Phase& phase) {
  const auto first_tile = [&](const Team& team, int place) {
    return topology::first_tile_of(team.first_rank + place, team.partition_workers, phase.tiles[team.partition]);
  };
  const auto tiles = [&](const Team& team) { return first_tile(team, team.size) - first_tile(team, 0); };
  const auto busy_teams = std::ranges::count_if(teams_, [&](const Team& team) { return tiles(team) > 0; });
  unfinished_teams_.store(1 + static_cast<int>(busy_teams), std::memory_order_release);
  for (int index = 0; index < teams(); ++index) {
    const Team& team = teams_[index];
    if (tiles(team) == 0) continue;
    counters_[index].unfinished.store(tiles(team), std::memory_order_release);
    for (int place = 0; place < team.size; ++place) {
      const Run run{.begin = static_cast<std::uint32_t>(first_tile(team, place)),
                    .local_only = phase.local_only,
                    .end = static_cast<std::uint32_t>(first_tile(team, place + 1))};
      counters_[index].runs[place].store(run, std::memory_order_release);
    }
  }
}

int TileShares::team_to_visit(int worker, int visit) const {
  const int own = members_[worker].team;
  const Team& team = teams_[own];
  if (visit < team.partition_teams)
    return team.partition_first_team + (own - team.partition_first_team + visit) % team.partition_teams;
  const int strangers = teams() - team.partition_teams;
  return (team.partition_first_team + team.partition_teams + (own + visit) % strangers) % teams();
}

bool TileShares::claim(int team, int worker, TileId& tile) {
  const Member self = members_[worker];
  tile.partition = teams_[team].partition;
  const bool is_local = tile.partition == teams_[self.team].partition;
  for (int step = 0; step < kTeamSize; ++step) {
    const bool is_own = step == 0 && team == self.team;
    std::atomic<Run>& word = counters_[team].runs[(self.place + step) % kTeamSize];
    for (Run run = word.load(); run.begin < run.end && (is_local || run.local_only == 0);) {
      Run rest = run;
      tile.index = static_cast<int>(is_own ? rest.begin++ : --rest.end);
      tile.next = rest.begin < rest.end ? std::optional(tile.index + (is_own ? 1 : -1)) : std::nullopt;
      if (word.compare_exchange_weak(run, rest)) return true;
    }
  }
  return false;
}

}  // namespace hostmoe::runtime
