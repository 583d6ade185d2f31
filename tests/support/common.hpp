#pragma once

#include <gtest/gtest.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <filesystem>
#include <initializer_list>
#include <string>
#include <vector>

#include "fixtures/synthetic.hpp"
#include "hostmoe/hostmoe.hpp"
#include "tests/support/usable_tables.hpp"

namespace hostmoe {

inline void PrintTo(Format format, std::ostream* out) { *out << format_name(format); }

namespace test {

using fixtures::Random;
using fixtures::Shape;
using fixtures::Workload;

inline Experts random_experts(Shape shape, Format format, Random& random) {
  return fixtures::random_experts(shape, {format, format, format}, random);
}

inline constexpr const char* kThreeNodes = "pack:3 [numa] core:1 pu:1";

// As odd as the format allows.
inline Shape odd_shape(Format format) {
  switch (kernels::format_info(format).row_multiple) {
    case 1: return {301, 139, 5, 2};
    case 32: return {352, 160, 5, 2};
    case 64: return {320, 192, 5, 2};
    default: return {512, 256, 5, 2};
  }
}

inline std::vector<std::string> usable_isas() {
  std::vector<std::string> names;
  for (const kernels::KernelTable* table : kernels::usable_tables()) names.emplace_back(table->isa);
  return names;
}

inline constexpr double kPreciseLimit = 1e-5;  // a tenth of what is promised

inline bool has_bf16(const std::string& isa) { return isa == "avx512_bf16" || isa == "amx"; }

// Of a layer, without `precise`. Rounding to 8 bits against a slice's largest value (about 2.3 sigma) is 0.5% off. That
// happens to the input of gate, of up and, with longer tails, of down: about 1.2% in all. In bf16 it is 0.3%, and 0.45%
// where oneDNN also rounds scaled FP8 weights.
inline double error_limit(Format format, const std::string& isa) {
  if (!kernels::format_info(format).is_float) return 0.018;
  return has_bf16(isa) && format != Format::f32 && format != Format::f16 ? 0.006 : kPreciseLimit;
}

// For suites over every format on every instruction set that runs here.
using FormatAndIsa = std::tuple<Format, std::string>;

inline auto each_format_and_isa() {
  return testing::Combine(testing::ValuesIn(all_formats().begin(), all_formats().end()),
                          testing::ValuesIn(usable_isas()));
}

inline std::string name_format_and_isa(const testing::TestParamInfo<FormatAndIsa>& info) {
  return std::string(format_name(std::get<0>(info.param))) + "_" + std::get<1>(info.param);
}

template <class T>
bool same_bits(const std::vector<T>& a, const std::vector<T>& b) {
  return a.size() == b.size() && (a.empty() || std::memcmp(a.data(), b.data(), a.size() * sizeof(T)) == 0);
}

template <class Action>
testing::AssertionResult fails_with(Action action, std::initializer_list<std::string_view> fragments) {
  try {
    action();
  } catch (const Error& error) {
    for (const std::string_view fragment : fragments) {
      if (std::string_view(error.what()).find(fragment) == std::string_view::npos) {
        return testing::AssertionFailure() << "'" << error.what() << "' lacks '" << fragment << "'";
      }
    }
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "no Error was thrown";
}

inline std::ptrdiff_t thread_count() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/task"), std::filesystem::directory_iterator());
}

// A path that is removed at the end of the scope.
class TemporaryFile {
 public:
  explicit TemporaryFile(const std::string& name)
      : path_(std::filesystem::path(testing::TempDir()) / ("hostmoe " + std::to_string(getpid()) + " " + name)) {}
  TemporaryFile(const TemporaryFile&) = delete;
  TemporaryFile& operator=(const TemporaryFile&) = delete;
  ~TemporaryFile() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

}  // namespace test
}  // namespace hostmoe
