#include <fmt/format.h>

#include <cmath>

#include "tests/support/common.hpp"
#include "tests/support/gguf_builder.hpp"

namespace hostmoe::test {
namespace {

class CheckpointTest : public testing::Test {
 protected:
  static constexpr Shape kShape{256, 32, 3, 2};
  static constexpr const char* kDown = "blk.2.ffn_down_exps.weight";
  Random random{6};
  Experts source = fixtures::random_experts(kShape, {Format::q4_k, Format::q6_k, Format::mxfp4}, random);
  GgufBuilder builder;
  TemporaryFile file{"modèle.gguf"};

  void SetUp() override { builder.add_layer(2, source); }

  Checkpoint open() {
    builder.write(file.path());
    return Checkpoint::open(file.path());
  }

  void expect_refusal(std::initializer_list<std::string_view> fragments, int layer = 2) {
    EXPECT_TRUE(fails_with([&] { (void)open().experts(layer); }, fragments));
    EXPECT_TRUE(fails_with([&] { (void)open().experts(layer); }, {file.path().string()}));
  }

  void expect_source_output(const Experts& loaded) {
    Backend backend;
    Workload work(kShape, 4, random);
    backend.load(loaded, {.precise = true}).forward(work.batch());
    EXPECT_LE(work.error(source), 1e-5);
  }
};

TEST_F(CheckpointTest, LoadsTheLayerAskedFor) {
  const Experts other = random_experts(kShape, Format::f16, random);
  builder.add_layer(20, other);
  builder.tensors["blk.0.ffn_down.weight"] = builder.tensors[kDown];
  EXPECT_EQ(open().layers(), (std::vector{2, 20}));
  EXPECT_EQ(open().top_k(), 2);
  expect_source_output(open().experts(2));
  expect_refusal({"layer 0 has no routed experts", "between 2 and 20"}, 0);
}

TEST_F(CheckpointTest, ALayerTakesNoExpertsFromAnotherOfTheSameShape) {
  const Experts other = fixtures::random_experts(kShape, {Format::q4_k, Format::q6_k, Format::mxfp4}, random);
  builder.add_layer(3, other);
  const Checkpoint checkpoint = open();
  Backend backend({.threads = 2});
  for (const std::vector<int>& map : {std::vector<int>{}, {2, 1, 0}}) {
    Layer layer = backend.load(checkpoint.experts(2), {.expert_map = map, .left_out = {0, 1}});
    const std::size_t bytes = layer.weight_bytes();
    EXPECT_TRUE(
        fails_with([&] { layer.load_experts(checkpoint.experts(3), std::array{0}); }, {"of layer 3", "from layer 2"}));
    EXPECT_EQ(layer.weight_bytes(), bytes);
    layer.load_experts(Checkpoint::open(file.path()).experts(2), std::array{0});
    layer.load_experts(source, std::array{1});
    EXPECT_GT(layer.weight_bytes(), bytes);
  }
}

TEST_F(CheckpointTest, MergedGateAndUpHaveGateRowsFirst) {
  source = random_experts(kShape, Format::q8_0, random);
  builder.add_layer(2, source);
  std::vector<std::byte> merged;
  const std::size_t matrix = source.gate.data.size() / kShape.experts;
  for (int expert = 0; expert < kShape.experts; ++expert) {
    for (const Projection& half : {source.gate, source.up}) {
      std::ranges::copy(half.data.subspan(expert * matrix, matrix), std::back_inserter(merged));
    }
  }
  builder.tensors["blk.2.ffn_gate_up_exps.weight"] = {{256, 64, 3}, 8, merged};
  expect_refusal({"ffn_gate_exps.weight"});
  builder.tensors.erase("blk.2.ffn_gate_exps.weight");
  builder.tensors.erase("blk.2.ffn_up_exps.weight");
  expect_source_output(open().experts(2));
}

TEST_F(CheckpointTest, EveryOtherTypeIsRefusedByName) {
  builder.tensors[kDown].type = 15;
  expect_refusal({kDown, "Q8_K"});
  for (std::uint32_t type = 0; type < 64; ++type) {
    builder.tensors[kDown].type = type;
    const std::string name = checkpoint::ggml_type_name(type);
    if (!find_format(name) && name != "F8_E4M3") expect_refusal({kDown, "not supported"});
  }
}

TEST_F(CheckpointTest, ATypeThatAForkHasNumberedOtherwiseIsRefusedByItsSize) {
  constexpr const char* kLast = "blk.2.ffn_up_exps.weight";
  constexpr std::size_t kWeights = std::size_t{256} * 32 * 3;
  const std::vector<std::byte> zeros(kWeights);
  for (const char* name : {"blk.2.ffn_gate_exps.weight", kLast}) {
    builder.add_layer(2, source);
    GgufBuilder::Tensor& tensor = builder.tensors[name];
    tensor.type = GgufBuilder::type_of(Format::q2_0);
    for (const std::size_t bytes_in_128 : {34, 38}) {
      tensor.data = std::span(zeros).first(kWeights / 128 * bytes_in_128);
      expect_refusal(
          {name, "as Q2_0 it takes 6912 bytes", name == kLast ? "the file ends" : "the next tensor", "fork"});
    }
    tensor.data = std::span(zeros).first(kWeights / 128 * 36);
    EXPECT_EQ(open().experts(2).count, 3);
  }
}

TEST_F(CheckpointTest, OtherBytesMayFollowTheLastTensor) {
  for (const Format format : {Format::q4_k, Format::q1_0, Format::q2_0}) {
    source = fixtures::random_experts(kShape, {format, format, Format::mxfp4}, random);
    builder.add_layer(2, source);
    builder.write(file.path());
    std::ofstream(file.path(), std::ios::app) << std::string(1000, 'x');
    expect_source_output(Checkpoint::open(file.path()).experts(2));
  }
}

TEST_F(CheckpointTest, AHeaderMayBeLongerThanTheReadersBuffer) {
  builder.strings["a.template"] = std::string(200'000, 'x');
  for (int key = 0; key < 9000; ++key) builder.numbers[fmt::format("b.{}", key)] = key;
  EXPECT_EQ(open().top_k(), 2);
  expect_source_output(open().experts(2));
}

TEST_F(CheckpointTest, ExpertsSayWhetherTheyIncludeTheRoutersScales) {
  const std::array<float, 3> scales = {1, 2, 3};
  builder.strings["general.architecture"] = "gemma4";
  EXPECT_FALSE(open().experts(2).includes_router_scales);
  for (const char* name : {"blk.2.ffn_gate_inp.per_expert_scale", "blk.2.ffn_down_exps.scale"}) {
    builder.tensors.erase("blk.2.ffn_gate_inp.per_expert_scale");
    builder.tensors[name] = {{3}, 0, std::as_bytes(std::span(scales))};
    EXPECT_TRUE(open().experts(2).includes_router_scales);
  }
  builder.strings["general.architecture"] = "qwen3moe";
  EXPECT_FALSE(open().experts(2).includes_router_scales);
}

TEST_F(CheckpointTest, WhatAStatedActivationLeavesOutComesFromTheFile) {
  using enum ActivationKind;
  const auto stated = [&](Activation activation) { return open().experts(2, activation); };
  for (const std::string architecture : {"deepseek4", "novel"}) {
    builder.strings["general.architecture"] = architecture;
    builder.numbers[architecture + ".swiglu_clamp_exp"] = 10;
    EXPECT_EQ(stated({}).activation.limit, 10);
    EXPECT_EQ(stated({}).warning, "");
    EXPECT_EQ(stated({swiglu, 3}).activation.limit, 3);
    EXPECT_EQ(stated({geglu, INFINITY}).activation.limit, 0);
    EXPECT_TRUE(fails_with([&] { stated({geglu}); }, {"a limit that does not fit"}));
  }
  builder.strings["general.architecture"] = "maple";
  EXPECT_TRUE(fails_with([&] { stated({}); }, {"limit", "must be stated"}));
  builder.strings["general.architecture"] = "kimi-k3";
  builder.numbers["kimi-k3.activation.situ_beta"] = 4;
  builder.numbers["kimi-k3.activation.situ_linear_beta"] = 25;
  EXPECT_EQ(stated({situ}).activation.alpha, 4);
  EXPECT_EQ(stated({situ}).activation.limit, 25);
  builder.strings["general.architecture"] = "muse-spark";
  EXPECT_TRUE(fails_with([&] { stated({}); }, {"normalizes"}));
}

TEST_F(CheckpointTest, Fp8sCodeForNanIsRefusedHoweverTheWeightsAreHeld) {
  for (const Format format : {Format::fp8, Format::mxfp8}) {
    Experts given = random_experts(kShape, format, random);
    std::vector<std::byte> codes(given.up.data.begin(), given.up.data.end());
    codes[(2 * 32 + 17) * row_bytes(format, 256) + 5] = std::byte{0xFF};
    given.up.data = codes;
    std::vector<Experts> all = {given};
    if (format == Format::fp8) {
      builder.add_layer(2, given);
      for (auto& entry : builder.tensors) entry.second.type = checkpoint::kGgmlTypes - 1;
      all.push_back(open().experts(2));
    }
    for (const Experts& experts : all) {
      Backend backend({.threads = 2});
      const auto is_named = [](auto action) { return fails_with(action, {"expert 2", "NaN", "rows 16 to 31"}); };
      EXPECT_TRUE(is_named([&] { (void)backend.load(experts); }));
      const Layer in_place = backend.load(experts, {.layout = Layout::in_place});
      for (const int tokens : {1, 1, 9}) {
        Workload work({256, 32, 3, 3}, tokens, random);
        EXPECT_TRUE(is_named([&] { in_place.forward(work.batch()); }));
      }
    }
  }
}

TEST_F(CheckpointTest, SideTensorsAreNeverIgnored) {
  builder.tensors["blk.2.ffn_up_exps.bias\x1b"] = builder.tensors[kDown];
  expect_refusal({"ffn_up_exps.bias\\x1b"});
}

TEST_F(CheckpointTest, ScalesAndBiasesMustFitTheWeights) {
  builder.tensors["blk.2.ffn_up_exps.scale"] = {{4}, 0, source.up.data.first(16)};
  expect_refusal({"ffn_up_exps.scale", "is [4]", "imply [3]"});
  builder.tensors["blk.2.ffn_up_exps.scale"] = {{3}, 1, source.up.data.first(6)};
  expect_refusal({"ffn_up_exps.scale", "F16, not F32"});
  builder.tensors["blk.2.ffn_down_exps.bias"] = {{3, 256}, 0, source.up.data.first(3072)};
  expect_refusal({"ffn_down_exps.bias", "imply [256, 3]"});
}

TEST_F(CheckpointTest, ANormOnEachExpertsOutputIsRefused) {
  builder.tensors["blk.2.ffn_post_exp_norm.weight"] = builder.tensors[kDown];
  expect_refusal({"ffn_post_exp_norm"});
}

TEST_F(CheckpointTest, AFamilyThatAlwaysClampsNeedsItsLimit) {
  builder.strings["general.architecture"] = "deepseek4";
  expect_refusal({"deepseek4.swiglu_clamp_exp is missing"});
}

TEST_F(CheckpointTest, RotatedWeightsAreRefused) {
  builder.numbers["prism.hadamard.version"] = 1;
  expect_refusal({"rotated"});
}

TEST_F(CheckpointTest, AnActivationThatIsNotKnownMustBeStated) {
  builder.numbers["qwen3moe.swiglu_clamp_exp"] = 10;
  expect_refusal({"clamped"});
  builder.strings["general.architecture"] = "novel";
  expect_refusal({"'novel' is unknown"});
  expect_source_output(open().experts(2, Activation{}));
  EXPECT_TRUE(fails_with([&] { (void)open().experts(2, Activation{ActivationKind::relu2}); }, {"has gate tensors"}));
  builder.strings.clear();
  expect_refusal({"general.architecture"});
}

TEST_F(CheckpointTest, MissingAndMismatchedTensorsAreNamed) {
  builder.tensors[kDown].shape = {32, 256, 2};
  builder.tensors[kDown].data = source.down.data.first(source.down.data.size() / 3 * 2);
  expect_refusal({"ffn_gate_exps.weight", "[256, 32, 3]", "[256, 32, 2]"});
  builder.tensors[kDown].shape = {48, 256, 1};
  expect_refusal({kDown, "multiple of 32"});
  builder.tensors[kDown].shape = {1U << 30, 1U << 30, 1U << 30};
  expect_refusal({kDown, "beyond"});
  builder.tensors.erase(kDown);
  expect_refusal({kDown, "missing"});
}

TEST_F(CheckpointTest, OtherFilesAreNamedForWhatTheyAre) {
  const auto opening = [&] { Checkpoint::open(file.path()); };
  EXPECT_TRUE(fails_with(opening, {"No such file"}));
  std::ofstream(file.path()) << "";
  EXPECT_TRUE(fails_with(opening, {"empty"}));
  std::ofstream(file.path()) << "version https://git-lfs.github.com/spec/v1\n";
  EXPECT_TRUE(fails_with(opening, {"Git LFS"}));
  std::ofstream(file.path()) << "{}";
  EXPECT_TRUE(fails_with(opening, {"not a GGUF file"}));
  EXPECT_TRUE(fails_with([] { Checkpoint::open("/"); }, {"no config.json"}));
  builder.version = 1;
  expect_refusal({"version 1"});
  builder.version = 3U << 24;
  expect_refusal({"big-endian"});
}

TEST_F(CheckpointTest, EveryTruncationIsRefused) {
  builder.write(file.path());
  const std::size_t header = builder.header().size();
  for (std::size_t size = std::filesystem::file_size(file.path()) - 1; size >= 4;
       size -= size > header + 997 ? 997 : 1) {
    std::filesystem::resize_file(file.path(), size);
    ASSERT_TRUE(fails_with([&] { (void)Checkpoint::open(file.path()).experts(2); }, {"truncated"})) << size;
  }
}

TEST_F(CheckpointTest, EachExpertMayBeATensorOfItsOwn) {
  const auto stacks = std::exchange(builder.tensors, {});
  builder.numbers["qwen3moe.expert_count"] = 3;
  for (const auto& [name, stack] : stacks) {
    for (std::size_t expert = 0, size = stack.data.size() / 3; expert < 3; ++expert) {
      builder.tensors[name.substr(0, name.find("_exps")) + "." + std::to_string(expert) + ".weight"] = {
          {stack.shape[0], stack.shape[1]}, stack.type, stack.data.subspan(expert * size, size)};
    }
  }
  expect_source_output(open().experts(2));
  builder.tensors["blk.2.ffn_up.1.weight"].type = 12;
  expect_refusal({"ffn_up.1.weight", "differs"});
  builder.tensors["blk.2.ffn_up.1.weight"].type = 14;
  std::erase_if(builder.tensors, [](const auto& entry) { return entry.first.ends_with(".2.weight"); });
  expect_refusal({"2 of its 3 experts"});
}

TEST_F(CheckpointTest, AnExpertsTensorsAreTheFilesBytes) {
  const std::array<float, 3> scales = {1, 2, 3};
  builder.tensors["blk.2.ffn_up_exps.scale"] = {{3}, 0, std::as_bytes(std::span(scales))};
  builder.strings["general.architecture"] = "unknown";
  const std::vector<StoredTensor> tensors = open().tensors(2, 1);
  ASSERT_EQ(tensors.size(), 4U);
  for (const StoredTensor& tensor : tensors) {
    const std::span<const std::byte> all = builder.tensors.at(tensor.name).data;
    EXPECT_TRUE(std::ranges::equal(tensor.bytes, all.subspan(all.size() / 3, all.size() / 3))) << tensor.name;
  }
  const auto down = std::ranges::find(tensors, kDown, &StoredTensor::name);
  EXPECT_EQ(down->type, "MXFP4");
  EXPECT_EQ(down->shape, (std::vector<std::int64_t>{256, 32}));
  EXPECT_TRUE(fails_with([&] { (void)open().tensors(2, 3); }, {"no expert 3"}));
}

TEST_F(CheckpointTest, ALayerInPlaceOutlivesItsCheckpointAndFile) {
  Backend backend;
  const Layer layer = backend.load(open().experts(2), {.precise = true, .layout = Layout::in_place});
  std::filesystem::remove(file.path());
  Workload work(kShape, 4, random);
  layer.forward(work.batch());
  EXPECT_LE(work.error(source), 1e-5);
}

std::ptrdiff_t mappings_of(const std::filesystem::path& path) {
  std::ptrdiff_t count = 0;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) count += line.ends_with(path.string()) ? 1 : 0;
  return count;
}

TEST_F(CheckpointTest, LayersShareOneMappingWhichGoesWithTheLast) {
  builder.add_layer(3, source);
  const Checkpoint checkpoint = open();
  Backend backend;
  std::vector<Layer> layers;
  for (const int layer : {2, 3, 2})
    layers.push_back(backend.load(checkpoint.experts(layer), {.precise = true, .layout = Layout::in_place}));
  EXPECT_EQ(mappings_of(file.path()), 1);
  layers.pop_back();
  Workload work(kShape, 4, random);
  layers.front().forward(work.batch());
  EXPECT_LE(work.error(source), 1e-5);
  layers.clear();
  EXPECT_EQ(mappings_of(file.path()), 0);
}

TEST_F(CheckpointTest, AFileThatIsOverwrittenAfterOpeningIsNamed) {
  // The clock that stamps files is coarse, and this test is quick.
  builder.write(file.path());
  std::filesystem::last_write_time(file.path(),
                                   std::filesystem::last_write_time(file.path()) - std::chrono::seconds(1));
  const Checkpoint checkpoint = Checkpoint::open(file.path());
  const Experts experts = checkpoint.experts(2);
  Backend backend;
  const Layer packed = backend.load(experts, {.precise = true});
  const Layer in_place = backend.load(experts, {.layout = Layout::in_place});
  Workload work(kShape, 4, random);
  in_place.forward(work.batch());
  ASSERT_FALSE(checkpoint.tensors(2, 0).empty());

  builder.write(file.path());
  const auto names_the_file = [&](auto action) { return fails_with(action, {file.path().string(), "has changed"}); };
  EXPECT_TRUE(names_the_file([&] { (void)checkpoint.experts(2); }));
  EXPECT_TRUE(names_the_file([&] { (void)checkpoint.tensors(2, 0); }));
  EXPECT_TRUE(names_the_file([&] { (void)backend.load(experts); }));
  EXPECT_TRUE(names_the_file([&] {
    for (int call = 0; call < 31; ++call) in_place.forward(work.batch());
  }));
  EXPECT_TRUE(names_the_file([&] { in_place.forward(work.batch()); }));
  EXPECT_TRUE(names_the_file([&] { (void)in_place.unpack(0); }));
  EXPECT_TRUE(names_the_file([&] { (void)backend.load(experts, {.layout = Layout::in_place}); }));
  packed.forward(work.batch());
  EXPECT_LE(work.error(source), 1e-5);
}

TEST_F(CheckpointTest, AFileThatIsTruncatedBeforeItIsReadIsNamed) {
  const Experts experts = open().experts(2);
  Backend backend;
  const Layer in_place = backend.load(experts, {.layout = Layout::in_place});
  std::filesystem::resize_file(file.path(), 4096);
  EXPECT_TRUE(fails_with([&] { (void)backend.load(experts); }, {file.path().string(), "truncated"}));
  Workload work(kShape, 4, random);
  EXPECT_TRUE(fails_with([&] { in_place.forward(work.batch()); }, {file.path().string(), "truncated"}));
}

TEST_F(CheckpointTest, AFileThatIsReplacedByRenamingStillLoadsAsItWas) {
  const Checkpoint checkpoint = open();
  const TemporaryFile other("other.gguf");
  std::ofstream(other.path()) << "something else";
  std::filesystem::rename(other.path(), file.path());
  expect_source_output(checkpoint.experts(2));
}

TEST_F(CheckpointTest, ADescriptionThatOutgrowsItsFileIsRefused) {
  Experts experts = open().experts(2);
  ++experts.count;
  EXPECT_TRUE(fails_with([&] { (void)Backend().load(experts); }, {"layer 2", "has 3 matrices"}));
  --experts.count;
  experts.up.format = Format::q4_k;
  EXPECT_TRUE(fails_with([&] { (void)Backend().load(experts); }, {"up projection", "cannot be changed"}));
}

TEST_F(CheckpointTest, ALayerBeyondTheFreeMemoryRunsInPlaceUnlessACopyIsAskedFor) {
  constexpr std::uint64_t kSide = 2048;
  constexpr std::uint64_t kMatrixBytes = kSide * kSide * sizeof(float);
  // The three tensors share one hole in the file, of half the machine's memory. A size that exceeds every machine's
  // would not always find addresses under ThreadSanitizer, which leaves a program as little as half a terabyte.
  const std::uint64_t count = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) / 2 / kMatrixBytes;
  for (auto& entry : builder.tensors) entry.second = {{kSide, kSide, count}, 0, {}};
  builder.write(file.path());
  std::filesystem::resize_file(file.path(), builder.header().size() + count * kMatrixBytes);
  const Experts experts = Checkpoint::open(file.path()).experts(2);
  Backend backend;
  const std::string needed = fmt::format("{:.2f} GB", static_cast<double>(3 * count * kMatrixBytes) / 1e9);
  EXPECT_TRUE(fails_with([&] { (void)backend.load(experts, {.layout = Layout::packed}); },
                         {file.path().string(), "layer 2", needed, "free"}));
  const auto stop = [](int, int) { throw Error(ErrorKind::other, "stopped"); };
  EXPECT_FALSE(
      fails_with([&] { (void)backend.load(experts, {.check_memory = false, .progress = stop}); }, {"are free"}));
  setenv("HOSTMOE_CHECK_MEMORY", "0", 1);  // NOLINT(concurrency-mt-unsafe): no other thread reads it
  EXPECT_FALSE(fails_with([&] { (void)backend.load(experts, {.progress = stop}); }, {"are free"}));
  unsetenv("HOSTMOE_CHECK_MEMORY");  // NOLINT(concurrency-mt-unsafe)
  Workload work({kSide, kSide, static_cast<int>(count), 1}, 1, random);
  backend.load(experts).forward(work.batch());
  EXPECT_EQ(work.output, std::vector<float>(kSide));
}

}  // namespace
}  // namespace hostmoe::test
