#include "cpu_backend/moe/schedule/cut.hpp"

#include <algorithm>

namespace hostmoe::moe {
namespace {

// A run's two ends are each rounded by up to half a step. With so many steps in it, it is within 15% of its share.
constexpr int kStepsPerRun = 7;

// Others can take over the tiles that a slow worker has not begun. A phase then ends with workers idle for half a tile
// on average, which is about 6% of it at this count.
constexpr int kTilesPerRun = 8;

// Beyond this, shorter tiles gain less than 0.1%.
constexpr int kMostTilesPerRun = 512;

// Reading so many weights takes a core two microseconds or more, which is about what it costs to involve it.
constexpr int kLeastTileWeights = 1 << 16;

// Smaller groups would spend more time on decoding the weights than on their tokens.
constexpr int kLeastGroupTokens = 2 * kReadingWork;

int bands_in(topology::RowRange rows) { return divide_up(rows.count, kBandRows); }

}  // namespace

bool sums_within_tiles(const Outline& outline, int workers) {
  return workers == 1 || outline.down.rows >= kStepsPerRun * kBandRows * workers;
}

Cut::Cut(PhaseKind kind, const Outline& outline, const Chunk& chunk) : kind_(kind), outline_(&outline), chunk_(&chunk) {
  switch (kind) {
    case PhaseKind::count:
      if (chunk.sections() > 1) cut_chores(chunk.sections());
      break;
    case PhaseKind::prepare:
      if (!chunk.is_short) cut_chores(chunk.sections() + divide_up(chunk.tokens, tokens_per_chore()));
      break;
    case PhaseKind::gate_up:
    case PhaseKind::multiply:
    case PhaseKind::down:
      if (!chunk.experts.empty()) cut_products();
      break;
    case PhaseKind::fetch:
    case PhaseKind::cool:
    case PhaseKind::place: {
      const bool is_due = kind == PhaseKind::fetch  ? chunk.fetches
                          : kind == PhaseKind::cool ? chunk.cools
                                                    : chunk.places;
      if (is_due && !chunk.experts.empty()) cut_chores(static_cast<int>(chunk.experts.size()));
      break;
    }
    case PhaseKind::sum:
      // Without any route there is no down, and this phase writes the zeros.
      if (chunk.experts.empty() || !(chunk.is_short || sums_within_tiles(outline, worthwhile_workers(outline.down)))) {
        int bands = 0;
        for (const topology::RowRange rows : outline.down.split) bands += bands_in(rows);
        cut_chores(bands * divide_up(chunk.tokens, tokens_per_chore()));
      }
      break;
  }
}

void Cut::cut_chores(int chores) {
  chores_ = chores;
  runs_ = std::min(outline_->workers, chores);
  run_length_ = std::min(kTilesPerRun, chores / runs_);
  if (kind_ != PhaseKind::fetch) return;
  // A fetch only starts reads, and a tile orders its own. In the background it also waits for them, and since tasks
  // start only between tiles, each then has a few experts.
  constexpr int kBackgroundExpertsPerTile = 4;
  run_length_ = chunk_->is_background ? std::clamp(chores / runs_ / kBackgroundExpertsPerTile, 1, kMostTilesPerRun) : 1;
}

int Cut::tokens_per_chore() const {
  constexpr int kValuesPerChore = 8192;  // So many take a few microseconds, far more than claiming a tile does.
  return divide_up(kValuesPerChore, kind_ == PhaseKind::sum ? kBandRows * chunk_->top_k : outline_->inputs);
}

// Sums go band by band, as down does, so a worker mostly reads what its neighbours wrote.
Chore Cut::chore(int index) const {
  if (kind_ == PhaseKind::fetch || kind_ == PhaseKind::cool || kind_ == PhaseKind::place)
    return {.expert = chunk_->experts[index].expert};
  Chore chore;
  const int each = tokens_per_chore();
  if (kind_ == PhaseKind::sum) {
    const int in_band = divide_up(chunk_->tokens, each);
    int band = index / in_band;
    const topology::RowRange* rows = outline_->down.split.data();
    for (; band >= bands_in(*rows); ++rows) band -= bands_in(*rows);
    chore.band = {rows->first + band * kBandRows, std::min(kBandRows, rows->count - band * kBandRows)};
    index %= in_band;
  } else if (index < chunk_->sections()) {
    return {.section = index};
  } else {
    index -= chunk_->sections();
  }
  chore.first_token = index * each;
  chore.tokens = std::min(each, chunk_->tokens - chore.first_token);
  return chore;
}

Line::Length Cut::least_tile(const MatrixOutline& matrix) const {
  return divide_up(kLeastTileWeights * kReadingWork, matrix.matrices * matrix.columns);
}

int Cut::worthwhile_workers(const MatrixOutline& matrix) const {
  const Line::Length length = Line::Length{matrix.split.back().end()} * chunk_->work();
  return static_cast<int>(std::clamp<Line::Length>(length / least_tile(matrix), 1, outline_->workers));
}

void Cut::cut_products() {
  line_ = Line(matrix(), kind_ == PhaseKind::down, *chunk_);
  runs_ = choose_grain(worthwhile_workers(matrix()));
  const Line::Length share = line_.length() / runs_;
  if (!matrix().holders.empty()) runs_ = outline_->workers;
  line_.grain.tolerance = share / kStepsPerRun;

  // A tile is about a band of an average expert, since the kernels are at their best on whole bands. While reading is
  // all that takes time, the height matters little, and tiles may be shorter so that there are enough to take over.
  const int experts = static_cast<int>(chunk_->experts.size());
  Line::Length tile = Line::Length{kBandRows} * chunk_->work() / (has_whole_bands() ? 1 : experts);
  if (chunk_->work() == kReadingWork * experts && !has_whole_bands()) tile = std::min(tile, share / kTilesPerRun);
  run_length_ =
      static_cast<int>(std::clamp<Line::Length>(share / std::max(tile, least_tile(matrix())), 1, kMostTilesPerRun));
}

// Takes the coarsest grain that gives so many workers even shares, and returns how many get one. Only the ends of a
// tile are cut, so most pieces are whole bands whatever the grain.
int Cut::choose_grain(int workers) {
  Line::Grain& grain = line_.grain;
  const bool is_down = kind_ == PhaseKind::down;
  grain.whole_bands = is_down && sums_within_tiles(*outline_, workers);
  grain.least_rows = is_down ? kernels::kPanelRows : kernels::kSliceColumns;
  if (grain.whole_bands || workers == 1) return workers;

  const int most_routes = std::ranges::max(chunk_->experts, {}, &ExpertRoutes::count).count;
  const auto longest_step = [&] {
    return Line::Length{grain.least_rows} * work_of(std::min(most_routes, grain.group_tokens));
  };
  const auto even_shares = [&] { return line_.length() / (kStepsPerRun * longest_step()); };
  while (even_shares() < workers && grain.group_tokens > kLeastGroupTokens) grain.group_tokens /= 2;
  if (even_shares() >= workers) return workers;

  // By now each worker has less than seven slices of eight tokens, which bounds the fragments' memory.
  constexpr int kLongestShare = kStepsPerRun * kernels::kSliceColumns * kLeastGroupTokens;
  static_assert(2 * sizeof(float) * kLongestShare <= kFragmentBytesPerWorker);
  static_assert(kLongestShare / kernels::kSliceColumns / kReadingWork <= kMeetingsPerWorker);
  grain.least_rows = kernels::kPanelRows / matrix().matrices;

  // If all steps are alike, a few of them make an even share too, provided that none is left over.
  if (most_routes <= grain.group_tokens && chunk_->work() == std::ssize(chunk_->experts) * work_of(most_routes)) {
    const Line::Length steps = line_.length() / longest_step();
    for (Line::Length each = divide_up<Line::Length>(steps, workers); each < kStepsPerRun; ++each) {
      if (steps % each == 0) return static_cast<int>(steps / each);
    }
  }
  return static_cast<int>(std::clamp<Line::Length>(even_shares(), 1, workers));
}

// Where the memory decides, each partition's workers are dealt the rows that it holds. If those are few, they soon take
// over the others' tiles.
Line::Point Cut::start_of(int tile) const {
  const MatrixOutline& outline = matrix();
  if (outline.holders.empty() || tile == tiles()) return line_.point_near(line_.length() * tile / tiles());
  std::size_t partition = 0;
  const auto own_tiles = [&] { return outline.holders[partition] * run_length_; };
  for (; tile >= own_tiles(); ++partition) tile -= own_tiles();
  const topology::RowRange rows = outline.split[partition];
  const Line::Length work = chunk_->work();
  return line_.point_near(rows.first * work + rows.count * work * tile / own_tiles());
}

std::optional<Piece> Cut::piece_at(Line::Point point) const {
  return point != line_.end() ? std::optional(line_.take(point, line_.end())) : std::nullopt;
}

}  // namespace hostmoe::moe
