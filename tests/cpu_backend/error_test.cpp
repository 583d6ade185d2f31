// Each kind of failure can be told from the others without reading its message, in C++ and in C.
#include <fstream>

#include "tests/support/c_api.hpp"
#include "tests/support/common.hpp"
#include "tests/support/gguf_builder.hpp"

namespace hostmoe::test {
namespace {

template <class Action>
std::optional<ErrorKind> kind_thrown_by(Action action) {
  try {
    action();
  } catch (const Error& error) {
    return error.kind();
  }
  return std::nullopt;
}

class ErrorKinds : public testing::Test {
 protected:
  static constexpr Shape kShape{64, 64, 4, 2};

  // Loads a layer of the file through both interfaces.
  void expect_file_to_give(int layer, ErrorKind kind, hostmoe_status status) {
    EXPECT_EQ(kind_thrown_by([&] { (void)backend.load(Checkpoint::open(file.path()).experts(layer)); }), kind);
    hostmoe_checkpoint* checkpoint = nullptr;
    hostmoe_layer* loaded = nullptr;
    hostmoe_status got = hostmoe_checkpoint_open(file.path().c_str(), &checkpoint, nullptr);
    if (got == HOSTMOE_OK) {
      got =
          hostmoe_layer_load_checkpoint(make_c_backend().get(), checkpoint, layer, nullptr, nullptr, &loaded, nullptr);
    }
    EXPECT_EQ(got, status);
    hostmoe_layer_destroy(loaded);
    hostmoe_checkpoint_destroy(checkpoint);
  }

  // Writes the layer as GGUF, with the first occurrence of some bytes replaced.
  void write_file(std::string_view from = {}, std::string_view to = {}) {
    GgufBuilder builder;
    builder.add_layer(0, experts);
    builder.write(file.path());
    std::fstream stream(file.path(), std::ios::in | std::ios::out | std::ios::binary);
    const std::string bytes(std::istreambuf_iterator<char>(stream), {});
    ASSERT_NE(bytes.find(from), std::string::npos);
    stream.seekp(static_cast<std::streamoff>(bytes.find(from))) << to;
  }

  Random random{4};
  Experts experts = random_experts(kShape, Format::q8_0, random);
  Workload work{kShape, 1, random};
  Backend backend{{.threads = 1}};
  TemporaryFile file{"kinds.gguf"};
};

TEST_F(ErrorKinds, OfFiles) {
  expect_file_to_give(0, ErrorKind::bad_file, HOSTMOE_BAD_FILE);
  write_file();
  expect_file_to_give(3, ErrorKind::invalid_argument, HOSTMOE_INVALID_ARGUMENT);
  std::filesystem::resize_file(file.path(), std::filesystem::file_size(file.path()) / 2);
  expect_file_to_give(0, ErrorKind::bad_file, HOSTMOE_BAD_FILE);
  write_file("GGUF\3", "GGUF\7");
  expect_file_to_give(0, ErrorKind::unsupported, HOSTMOE_UNSUPPORTED);
  write_file("qwen3moe", "novelmoe");
  expect_file_to_give(0, ErrorKind::unknown_architecture, HOSTMOE_UNKNOWN_ARCHITECTURE);
}

TEST_F(ErrorKinds, OfCallsSurviveTheWorkers) {
  const Layer layer = backend.load(experts);
  work.expert_ids[0] = 99;
  EXPECT_EQ(kind_thrown_by([&] { layer.submit(work.batch()).wait(); }), ErrorKind::invalid_argument);
  backend.shut_down();
  EXPECT_EQ(kind_thrown_by([&] { layer.forward(work.batch()); }), ErrorKind::shut_down);
  EXPECT_EQ(kind_thrown_by([&] { (void)backend.load(experts, {.layout = Layout::in_place}); }), ErrorKind::shut_down);
}

TEST_F(ErrorKinds, OfOptions) {
  EXPECT_EQ(kind_thrown_by([] { Backend({.threads = -1}); }), ErrorKind::invalid_argument);
  EXPECT_EQ(kind_thrown_by([] { Backend({.cpus = {-1}}); }), ErrorKind::invalid_argument);
  EXPECT_EQ(kind_thrown_by([] { Backend({.isa = "z80"}); }), ErrorKind::unsupported);
}

// The weights are never read, since the check for free memory comes first. The name makes the load wrap the error.
TEST_F(ErrorKinds, OfALayerThatDoesNotFit) {
  constexpr int kWidth = 1 << 17;
  const Projection huge{.data = {experts.up.data.data(), sizeof(float) * kWidth * kWidth * 256}};
  const Experts too_large{256, kWidth, kWidth, huge, huge, huge, {}, false, nullptr, "a name"};
  EXPECT_EQ(kind_thrown_by([&] { (void)backend.load(too_large); }), ErrorKind::out_of_memory);
  const CExperts described(too_large);
  hostmoe_layer* none = nullptr;
  EXPECT_EQ(hostmoe_layer_load(make_c_backend().get(), &described.experts, nullptr, &none, nullptr),
            HOSTMOE_OUT_OF_MEMORY);
}

}  // namespace
}  // namespace hostmoe::test
