// Beside a GPU, the plug-in must leave ggml's schedule as it is, and compute what that gives to the CPU.
#include <ggml-cpu.h>
#include <gtest/gtest.h>

#include <algorithm>

#include "tests/integrations/llama/graphs.hpp"
#include "tests/integrations/llama/stand_in_gpu.hpp"
#include "tests/support/system.hpp"

namespace hostmoe::test {
namespace {

constexpr int kFewTokens = 6;  // With fewer, floats in place are left to ggml.

class BesideGpu : public testing::Test {
 protected:
  // Whether a second copy gains depends on the machine, and under a sanitizer everything does.
  Variable budget_{"HOSTMOE_LAYOUT_BUDGET", "0"};

  static Outcome compare(const Design& design, int tokens) {
    const Outcome stock = Model(design, false).run(tokens);
    Outcome ours = Model(design, true).run(tokens);
    EXPECT_EQ(ours.schedule, stock.schedule);
    EXPECT_LE(difference(ours, stock), 1e-5);
    EXPECT_EQ(stock.whole_layers + stock.single_products, 0);
    return ours;
  }

  static void expect_one_call(const Design& design, int tokens) {
    const Outcome outcome = compare(design, tokens);
    EXPECT_EQ(outcome.whole_layers, 1);
    EXPECT_EQ(outcome.single_products, 0);
    EXPECT_EQ(std::ranges::count(outcome.schedule, "MUL_MAT_ID on CPU, in host memory"), design.merged ? 2 : 3);
  }

 private:
  StandInGpu gpu_;
};

TEST_F(BesideGpu, SmallBatchesRunOnOurWorkersAsOneCall) {
  for (int choice = 0; choice < 32; ++choice) {
    SCOPED_TRACE(choice);
    expect_one_call({.merged = (choice & 1) != 0,
                     .scaled = (choice & 2) != 0,
                     .biased = (choice & 4) != 0,
                     .rescaled = (choice & 8) != 0,
                     .cached = (choice & 16) != 0},
                    choice % 3 == 0 ? 31 : kFewTokens);
  }
}

TEST_F(BesideGpu, LargeBatchesGoToTheGpuUnlessThatIsTurnedOff) {
  const Outcome outcome = compare({}, 32);
  EXPECT_EQ(std::ranges::count(outcome.schedule, "MUL_MAT_ID on STAND_IN"), 3);
  EXPECT_EQ(outcome.whole_layers + outcome.single_products, 0);
  expect_one_call({.op_offload = false}, 70);
}

TEST_F(BesideGpu, OtherGraphsRunProductByProductAndALoraIsLeftToGgml) {
  EXPECT_EQ(compare({.lora = true}, kFewTokens).single_products, 3);
  EXPECT_EQ(compare({.merged = true, .weight_on_input = true}, kFewTokens).single_products, 2);
}

TEST_F(BesideGpu, TheAbortCallbackEndsTheGraphAsInStock) {
  for (const Design& design :
       {Design{.aborts = true, .threads = 1}, Design{.lora = true, .aborts = true, .threads = 1}}) {
    EXPECT_EQ(Model(design, false).run(kFewTokens).status, GGML_STATUS_ABORTED);
    const Outcome outcome = Model(design, true).run(kFewTokens);
    EXPECT_EQ(outcome.status, GGML_STATUS_ABORTED);
    EXPECT_EQ(outcome.whole_layers + outcome.single_products, 1);
  }
}

TEST_F(BesideGpu, AMapThatRenumbersTheExpertsIsNotTakenForTheCaches) {
  const Design design{.biased = true, .cached = true};
  const Model stock(design, false);
  const Model ours(design, true);
  for (const Model* model : {&stock, &ours}) ggml_set_i32_1d(model->tensor("cpu_map"), 0, 1);
  const Outcome outcome = ours.run(kFewTokens);
  EXPECT_LE(difference(outcome, stock.run(kFewTokens)), 1e-5);
  EXPECT_EQ(outcome.single_products, 3);
}

TEST_F(BesideGpu, ACopyIsMadeOnRequestAndGoesWithTheModel) {
  for (const auto& [layout, words] :
       {std::pair{"", "the experts in place\n"},
        std::pair{"packed", "the experts packed beside llama.cpp's copy, for 10 MB more\n"}}) {
    const Variable variable("HOSTMOE_LAYOUT", layout);
    testing::internal::CaptureStderr();
    expect_one_call({.biased = true}, kFewTokens);
    const std::string said = testing::internal::GetCapturedStderr();
    EXPECT_TRUE(said.ends_with(words)) << said;
    EXPECT_EQ(said.find("compute the"), said.rfind("compute the")) << said;
    EXPECT_TRUE(worker_folders().empty());
  }
}

TEST_F(BesideGpu, WeightsThatStayInPlaceAreNotQuantized) {
  const Variable variable("HOSTMOE_QUANTIZE", "4");
  expect_one_call({}, kFewTokens);
}

TEST_F(BesideGpu, ExpertsThatStockWouldRepackStayOnTheCpu) {
  const Outcome outcome = Model({.type = GGML_TYPE_Q4_0}, true, Loading::no_host).run(70);
  EXPECT_EQ(outcome.whole_layers, 1);
  EXPECT_EQ(Model({}, true, Loading::no_host).run(70).whole_layers, 0);
}

}  // namespace
}  // namespace hostmoe::test
