// How checkpoints use their mappings: a file that shrinks must give an Error, and pages in use must stay.
#include <fmt/format.h>

#include <cmath>
#include <fstream>

#include "checkpoint/gguf/gguf_model.hpp"
#include "checkpoint/hub/hub_model.hpp"
#include "tests/support/common.hpp"
#include "tests/support/gguf_builder.hpp"

namespace hostmoe::test {
namespace {

using namespace checkpoint;

class MappedFilesTest : public testing::Test {
 protected:
  static constexpr int kHidden = 1024;
  static constexpr int kIntermediate = 600;
  TemporaryFile file{"mapped"};
  Random random{2};
  LiveLayers live_layers;

  // The step's file is not checked when it is mapped, as if the truncation came just after that check. A file beyond
  // the first few hundred has no descriptor, and is read through its mapping alone.
  void expect_errors_from_truncation(auto write, auto read_model) {
    for (const int earlier_files : {0, kMaxFiles}) {
      for (const int step : {0, 1, 2}) {
        write();
        const ModelFile shard{file.path(),
                              [mapping = ModelFile::open(file.path(), earlier_files).map()] { return mapping; }};
        int begun = -1;
        const auto begin_step = [&] {
          if (++begun == step) std::filesystem::resize_file(file.path(), 0);
        };
        const auto load = [&] {
          begin_step();
          const std::unique_ptr<Model> model = read_model(shard);
          begin_step();
          const Experts experts = describe_experts(*model, 0, {}, live_layers);
          begin_step();
          (void)Backend({.threads = 2}).load(experts);
        };
        EXPECT_TRUE(fails_with(load, {"truncated"}));
        EXPECT_EQ(begun, step);
      }
    }
  }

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
  expect_errors_from_truncation([&] { write_transposed(); }, model_in);
}

TEST_F(MappedFilesTest, InGgufToo) {
  const Experts source = random_experts({64, 32, 2, 1}, Format::q8_0, random);
  GgufBuilder builder;
  builder.add_layer(0, source);
  const std::array<float, 2> scales = {1, 2};
  builder.tensors["blk.0.ffn_down_exps.scale"] = {{2}, 0, std::as_bytes(std::span(scales))};
  expect_errors_from_truncation([&] { builder.write(file.path()); },
                                [](const ModelFile& part) {
                                  return gguf_model({{part}, parse_gguf(part.map())});
                                });
}

TEST_F(MappedFilesTest, TransposedWeightsAreReadRightlyWithADescriptorOrWithout) {
  write_transposed();
  expect_packed_like_in_place(ModelFile::open(file.path()));
  expect_packed_like_in_place(ModelFile::open(file.path(), kMaxFiles));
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
