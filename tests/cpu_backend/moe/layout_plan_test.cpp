// The rules of the automatic layout, on described machines and models. Nothing here is measured.
#include <map>

#include "cpu_backend/moe/layout/plan.hpp"
#include "tests/support/common.hpp"

namespace hostmoe::test {
namespace {

using moe::PlannedWeights;

constexpr double kGigabyte = 1e9;

struct DescribedMachine {
  int cores;
  double read_gigabytes;  // All cores together read so many in a second.
  double memory_gigabytes;
  double slowness = 1;  // Its arithmetic takes so many times as long as that of a Zen 5.
};

moe::Speeds speeds_of(const DescribedMachine& machine) {
  // The picoseconds for a weight in place, packed and widened.
  static const std::map<Format, std::array<double, 3>> kZen5 = {{Format::iq2_xs, {25, 21, 8}},
                                                                {Format::iq3_s, {36, 27, 7}},
                                                                {Format::q2_k, {13, 9.5, 9.5}},
                                                                {Format::q4_k, {12, 7, 7}}};
  return {[=] { return machine.read_gigabytes * kGigabyte / machine.cores; },
          [=](Format format, Layout layout) {
            const int column = layout == Layout::in_place ? 0 : layout == Layout::packed ? 1 : 2;
            return 1e-12 * machine.slowness * kZen5.at(format)[column];
          }};
}

struct LoadedModel {
  std::map<Format, std::map<Layout, int>> matrices;
  moe::MemoryOutlook memory;
};

// Loads the matrices one after the other, from a file.
LoadedModel load_on(const DescribedMachine& machine, std::span<const PlannedWeights> model,
                    moe::MemoryOutlook memory = {}) {
  LoadedModel loaded;
  memory.free = machine.memory_gigabytes * kGigabyte;
  for (const PlannedWeights& weights : model) memory.wanted += weights.bytes;
  for (; !model.empty(); model = model.subspan(1)) {
    const PlannedWeights& next = model.front();
    const Layout layout =
        moe::has_room_for_copy(memory, next.bytes)
            ? moe::choose_layouts(model.first(1), model.subspan(1), memory, speeds_of(machine)).front()
            : Layout::in_place;
    ++loaded.matrices[next.format][layout];
    const double extra = moe::extra_bytes(next, layout);
    const double moved = layout == Layout::in_place || next.source_stays ? 0 : next.bytes;
    memory.wanted -= moved;
    memory.free -= moved + extra;
    memory.copied += moved + extra;
    memory.extra += extra;
  }
  loaded.memory = memory;
  return loaded;
}

// It has 50 matrices of each format, in turns.
std::vector<PlannedWeights> model_of(double gigabytes, std::vector<Format> formats, bool source_stays = false) {
  std::vector<PlannedWeights> model(50 * formats.size());
  for (std::size_t i = 0; i < model.size(); ++i)
    model[i] = {formats[i % formats.size()], gigabytes * kGigabyte / static_cast<double>(model.size()), source_stays};
  return model;
}

const std::vector kMixedFormats = {Format::iq2_xs, Format::iq3_s, Format::q4_k};

TEST(LayoutPlan, WidensOnlyWhereTheCoresAreBoundByArithmetic) {
  const std::tuple<const char*, DescribedMachine, bool> machines[] = {
      {"8 cores with AVX2 and two channels", {8, 45, 64, 5}, true},
      {"8 cores of Zen 5 with two channels", {8, 70, 64}, false},
      {"8 cores of a Zen 5 server", {8, 300, 64}, true},
      {"32 cores with AVX2 and eight channels", {32, 160, 256, 5}, true},
      {"32 cores of Zen 5 with four channels", {32, 160, 256}, false},
      {"192 cores of Zen 5 with 24 channels", {192, 1000, 1536}, false},
      {"192 slow cores with 12 channels", {192, 400, 768, 4}, false}};
  for (const auto& [name, machine, gains] : machines) {
    LoadedModel loaded = load_on(machine, model_of(20, kMixedFormats));
    for (const Format format : {Format::iq2_xs, Format::iq3_s})
      EXPECT_EQ(loaded.matrices[format][gains ? Layout::widened : Layout::packed], 50) << name;
    EXPECT_EQ(loaded.matrices[Format::q4_k][Layout::packed], 50) << name;
  }
}

TEST(LayoutPlan, GivesShortMemoryToWhatGainsMostForAByteEvenIfThatComesLast) {
  std::vector<PlannedWeights> model = model_of(22, {Format::iq2_xs});
  std::ranges::copy(model_of(22, {Format::iq3_s}), std::back_inserter(model));
  LoadedModel loaded = load_on({8, 45, 64, 5}, model);
  EXPECT_EQ(loaded.matrices[Format::iq3_s][Layout::widened], 50);
  EXPECT_GT(loaded.matrices[Format::iq2_xs][Layout::widened], 0);
  EXPECT_GT(loaded.matrices[Format::iq2_xs][Layout::packed], 25);
}

TEST(LayoutPlan, TakesAtMostHalfOfWhatWouldStayFree) {
  for (const bool source_stays : {false, true}) {
    for (int size = 2; size < 130; size += 2) {
      const LoadedModel loaded = load_on({8, 45, 64, 5}, model_of(size, kMixedFormats, source_stays));
      EXPECT_LE(loaded.memory.extra, std::max(64 - size, 0) * kGigabyte / 2) << size;
      EXPECT_EQ(loaded.memory.extra > 0, size <= 56) << size;
      EXPECT_GE(loaded.memory.free, 6.39 * kGigabyte) << size;
    }
  }
}

TEST(LayoutPlan, CopiesPartOfAModelThatBarelyFitsAndNoneOfALargerOne) {
  const auto packed_gigabytes = [](double size, bool is_guess = false) {
    return load_on({32, 160, 100}, model_of(size, {Format::q4_k}), {.is_guess = is_guess}).memory.copied / kGigabyte;
  };
  EXPECT_NEAR(packed_gigabytes(89), 89, 1e-6);
  EXPECT_NEAR(packed_gigabytes(95), 49.4, 1e-6);
  EXPECT_EQ(packed_gigabytes(101), 0);
  EXPECT_EQ(packed_gigabytes(400), 0);
  EXPECT_NEAR(packed_gigabytes(400, true), 48, 1e-6);  // The program may be loading only a few layers.
}

TEST(LayoutPlan, MakesASecondCopyOnlyOfWhatGainsHalfOrMore) {
  const auto model = model_of(10, {Format::iq2_xs, Format::q2_k, Format::q4_k}, true);
  LoadedModel loaded = load_on({8, 300, 64}, model);
  EXPECT_EQ(loaded.matrices[Format::iq2_xs][Layout::widened], 50);
  EXPECT_EQ(loaded.matrices[Format::q2_k][Layout::in_place], 50);  // It would gain 22%.
  EXPECT_EQ(loaded.matrices[Format::q4_k][Layout::in_place], 50);  // Memory binds it either way.
  EXPECT_EQ(load_on({8, 300, 64, 5}, model).matrices[Format::q4_k][Layout::packed], 50);
  EXPECT_EQ(load_on({192, 1000, 1536}, model).memory.extra, 0);
}

TEST(LayoutPlan, KeepsToABudgetAndToTheMemory) {
  const auto extra_with = [](double budget) {
    return load_on({8, 45, 64, 5}, model_of(50, {Format::iq2_xs}), {.budget = budget * kGigabyte}).memory.extra;
  };
  EXPECT_EQ(extra_with(0), 0);
  EXPECT_NEAR(extra_with(2), 1.75 * kGigabyte, 0.25 * kGigabyte);
  EXPECT_NEAR(extra_with(1000), 7.35 * kGigabyte, 0.25 * kGigabyte);
}

TEST(LayoutPlan, LeavesRoomForTheOtherRanks) {
  const auto model = model_of(30, {Format::iq2_xs});
  EXPECT_GT(load_on({8, 45, 64, 5}, model).memory.extra, 0);
  const moe::MemoryOutlook memory{.free = 64 * kGigabyte, .wanted = 30 * kGigabyte, .ranks = 2};
  EXPECT_EQ(moe::choose_layouts(std::span(model).first(1), {}, memory, speeds_of({8, 45, 64, 5})).front(),
            Layout::packed);
}

TEST(LayoutPlan, LeavesASmallModelsRuntimeMoreThanATenth) {
  EXPECT_NEAR(load_on({8, 45, 3.05}, model_of(2.7, {Format::q4_k})).memory.copied, 1.5 * kGigabyte, 0.05 * kGigabyte);
}

TEST(LayoutPlan, CopiesOnlyWhatAllFindsAddresses) {
  const PlannedWeights next{Format::iq2_xs, kGigabyte};
  const auto with_addresses = [](double gigabytes) {
    return moe::MemoryOutlook{.free = 64 * kGigabyte, .wanted = 10 * kGigabyte, .addresses = gigabytes * kGigabyte};
  };
  EXPECT_FALSE(moe::has_room_for_copy(with_addresses(10), next.bytes));
  EXPECT_TRUE(moe::has_room_for_copy(with_addresses(11), next.bytes));
  const moe::Speeds speeds = speeds_of({8, 45, 64, 5});
  EXPECT_EQ(moe::choose_layouts({&next, 1}, {}, with_addresses(11), speeds).front(), Layout::packed);
  EXPECT_EQ(moe::choose_layouts({&next, 1}, {}, with_addresses(12), speeds).front(), Layout::widened);
}

TEST(LayoutPlan, MeasuresNothingThatCouldNotChangeIt) {
  const PlannedWeights weights[] = {{Format::q4_k, kGigabyte}, {Format::iq2_xs, kGigabyte}};
  const moe::Speeds none;  // Calling these would throw.
  EXPECT_EQ(moe::choose_layouts(std::span(weights).first(1), {}, {.free = 64 * kGigabyte}, none).front(),
            Layout::packed);
  EXPECT_EQ(moe::choose_layouts(weights, {}, {.free = 2.1 * kGigabyte, .wanted = 2 * kGigabyte}, none).back(),
            Layout::packed);
}

}  // namespace
}  // namespace hostmoe::test
