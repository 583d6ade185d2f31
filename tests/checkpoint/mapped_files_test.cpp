// How checkpoints use their mappings: a file that shrinks must give an Error, and pages in use must stay.
#include <fmt/format.h>
#include <sys/syscall.h>
#include <sys/uio.h>

#include <cmath>

#include "checkpoint/gguf/gguf_model.hpp"
#include "checkpoint/hub/hub_model.hpp"
#include "tests/support/common.hpp"
#include "tests/support/gguf_builder.hpp"
#include "tests/support/system.hpp"

namespace hostmoe::test {
namespace {

using namespace checkpoint;

class MappedFilesTest : public testing::Test {
 protected:
  // Gate and up are more rows than a load copies at once.
  static constexpr int kHidden = 1024;
  static constexpr int kIntermediate = 600;
  TemporaryFile file{"mapped"};
  Random random{2};
  LiveLayers live_layers;

  // Emulators lack the call that makes copies from a mapping safe.
  void SetUp() override {
    if (process_vm_writev(getpid(), nullptr, 0, nullptr, 0, 0) != 0) GTEST_SKIP() << "no process_vm_writev";
  }

  // The result knows nothing of its file. So no check notices a truncation, as if that came just after each check.
  [[nodiscard]] ModelFile unchecked_file() const {
    return {file.path(), [mapping = io::InputFile(file.path()).map()] { return mapping; }};
  }

  void truncate() const { std::filesystem::resize_file(file.path(), 0); }

  // One expert of gpt-oss, whose stacks are transposed and have biases.
  void write_transposed() {
    std::string header;
    std::size_t floats = 0;
    const auto add = [&](const char* name, const std::string& shape, std::size_t count) {
      header += fmt::format(R"({}"layers.0.experts.{}":{{"dtype":"F32","shape":[1,{}],"data_offsets":[{},{}]}})",
                            floats == 0 ? '{' : ',', name, shape, 4 * floats, 4 * (floats + count));
      floats += count;
    };
    constexpr std::size_t kMatrix = std::size_t{kHidden} * kIntermediate;
    add("gate_up_proj", fmt::format("{},{}", kHidden, 2 * kIntermediate), 2 * kMatrix);
    add("down_proj", fmt::format("{},{}", kIntermediate, kHidden), kMatrix);
    add("down_proj_bias", fmt::format("{}", kHidden), kHidden);
    header += '}';
    std::vector<float> values(floats);
    for (float& value : values) value = std::uniform_real_distribution(-0.05F, 0.05F)(random);
    const std::uint64_t length = header.size();
    io::replace_file(file.path(), {std::as_bytes(std::span(&length, 1)), std::as_bytes(std::span(header)),
                                   std::as_bytes(std::span(values))});
  }

  static std::unique_ptr<Model> model_in(const ModelFile& shard) {
    HubFiles files;
    files.config = parse_hub_config(std::as_bytes(std::span(std::string_view(R"({"model_type":"gpt_oss"})"))));
    files.add(shard);
    return hub_model(std::move(files));
  }

  void expect_packed_like_in_place(const ModelFile& shard) {
    const Experts experts = describe_experts(*model_in(shard), 0, {}, live_layers);
    Backend backend({.threads = 2});
    Workload work({kHidden, kIntermediate, 1, 1}, 2, random);
    backend.load(experts, {.layout = Layout::in_place}).forward(work.batch());
    const std::vector<float> expected = std::exchange(work.output, std::vector<float>(work.output.size()));
    backend.load(experts).forward(work.batch());
    EXPECT_TRUE(std::isnormal(expected[0]));
    EXPECT_TRUE(same_bits(work.output, expected));
  }
};

TEST_F(MappedFilesTest, ATruncationAtAnyStepOfALoadIsAnError) {
  write_transposed();
  const ModelFile shard = unchecked_file();
  const std::unique_ptr<Model> model = model_in(shard);
  const Experts experts = describe_experts(*model, 0, {}, live_layers);
  truncate();
  EXPECT_TRUE(fails_with([&] { (void)model_in(shard); }, {"truncated"}));
  EXPECT_TRUE(fails_with([&] { (void)describe_experts(*model, 0, {}, live_layers); }, {"truncated"}));
  EXPECT_TRUE(fails_with([&] { (void)Backend({.threads = 2}).load(experts); }, {"truncated"}));
}

TEST_F(MappedFilesTest, InGgufToo) {
  const Experts source = random_experts({64, 32, 2, 1}, Format::q8_0, random);
  GgufBuilder builder;
  builder.add_layer(0, source);
  const std::array<float, 2> scales = {1, 2};
  builder.tensors["blk.0.ffn_down_exps.scale"] = {{2}, 0, std::as_bytes(std::span(scales))};
  builder.write(file.path());
  const ModelFile part = unchecked_file();
  const std::unique_ptr<Model> model = gguf_model({{part}, parse_gguf(part.map())});
  const Experts experts = describe_experts(*model, 0, {}, live_layers);
  truncate();
  EXPECT_TRUE(fails_with([&] { (void)parse_gguf(part.map()); }, {"truncated"}));
  EXPECT_TRUE(fails_with([&] { (void)describe_experts(*model, 0, {}, live_layers); }, {"truncated"}));
  EXPECT_TRUE(fails_with([&] { (void)Backend({.threads = 2}).load(experts); }, {"truncated"}));
}

TEST_F(MappedFilesTest, TransposedWeightsAreCopiedRightlyWithADescriptorOrWithout) {
  write_transposed();
  const auto check_both = [&] {
    expect_packed_like_in_place(ModelFile::open(file.path()));
    expect_packed_like_in_place(ModelFile::open(file.path(), kMaxFiles));
  };
  check_both();
  with_calls_refused({SYS_process_vm_writev}, EPERM, check_both);
}

std::size_t resident_kib_of(const std::filesystem::path& path) {
  std::size_t total = 0;
  bool is_ours = false;
  std::ifstream maps("/proc/self/smaps");
  for (std::string line; std::getline(maps, line);) {
    is_ours |= line.ends_with(path.string());
    if (is_ours && line.starts_with("Rss:")) total += std::stoul(line.substr(line.find(':') + 1));
    is_ours &= !line.starts_with("Rss:");
  }
  return total;
}

TEST_F(MappedFilesTest, ALayersPagesStayUntilItsLastDescriptionGoes) {
  constexpr Shape kShape{256, 256, 4, 4};
  const Experts source = random_experts(kShape, Format::f32, random);
  GgufBuilder builder;
  builder.add_layer(0, source);
  builder.add_layer(1, source);
  builder.write(file.path());
  std::optional checkpoint = Checkpoint::open(file.path());
  const Experts keeps_the_mapping = checkpoint->experts(1);
  Backend backend({.threads = 2});
  std::optional layer = backend.load(checkpoint->experts(0), {.layout = Layout::in_place, .left_out = {3}});
  Workload work(kShape, 4, random);
  layer->forward(work.batch());
  const std::size_t resident = resident_kib_of(file.path());
  ASSERT_GE(resident, 3 * 3 * 256U);

  layer->load_experts(checkpoint->experts(0), std::array{3});
  EXPECT_GE(resident_kib_of(file.path()), resident);
  (void)checkpoint->tensors(0, 0);
  checkpoint.reset();
  EXPECT_GE(resident_kib_of(file.path()), resident);
  layer.reset();
  EXPECT_LT(resident_kib_of(file.path()), resident / 2);
}

}  // namespace
}  // namespace hostmoe::test
