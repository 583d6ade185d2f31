// The fuzzers' property, on a few seeded mutations: a checkpoint is read within its bounds, or refused with an Error.
#include <gtest/gtest.h>

#include <random>

#include "tests/checkpoint/fuzz/readers.hpp"

namespace hostmoe::test {
namespace {

void mutate_samples(const std::vector<std::string>& samples, bool (*read)(std::string_view), int rounds) {
  constexpr std::size_t kHeaderBytes = 700;
  std::mt19937 random(1);
  for (const std::string& sample : samples) {
    ASSERT_TRUE(read(sample)) << sample.substr(0, kHeaderBytes);
    int accepted = 0;
    for (int round = 0; round < rounds; ++round) {
      std::string bytes = sample;
      for (int i = 0; i <= round % 3; ++i) {
        char& byte = bytes[random() % std::min(bytes.size(), kHeaderBytes)];
        const bool is_digit = byte >= '0' && byte <= '9';
        byte = static_cast<char>(is_digit ? '0' + random() % 10 : random() % 3 == 0 ? 0xFF : random());
      }
      accepted += read(bytes) ? 1 : 0;
    }
    EXPECT_GT(accepted, 0);
    EXPECT_LT(accepted, rounds);
  }
}

TEST(Mutations, OfGgufAreRefusedOrStayInBounds) { mutate_samples(gguf_samples(), read_gguf, 3000); }

TEST(Mutations, OfSafetensorsAreRefusedOrStayInBounds) { mutate_samples(safetensors_samples(), read_safetensors, 500); }

}  // namespace
}  // namespace hostmoe::test
