#include "bench/layer/thread_sweep.hpp"

#include <gtest/gtest.h>

namespace hostmoe::test {
namespace {

TEST(ThreadSweep, RecommendsTheFewestThreadsThatAreAboutAsFastAsAny) {
  bench::ThreadSweep sweep;
  sweep.add(168, 1, 110);
  sweep.add(96, 1, 100);
  sweep.add(64, 1, 102);
  sweep.add(32, 1, 150);
  EXPECT_EQ(sweep.for_decode(), 64);
  EXPECT_EQ(sweep.for_prompts(), std::nullopt);

  // Short and long prompts count alike, although the long one takes most of the time.
  sweep.add(96, 32, 10);
  sweep.add(96, 512, 110);
  sweep.add(168, 32, 20);
  sweep.add(168, 512, 90);
  EXPECT_EQ(sweep.for_prompts(), 96);
  EXPECT_EQ(sweep.for_decode(), 64);
}

}  // namespace
}  // namespace hostmoe::test
