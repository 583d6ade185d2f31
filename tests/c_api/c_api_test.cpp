// The C interface gives the bits that the C++ one does, and turns every failure into a status.
#include "tests/support/c_api.hpp"

#include <cstddef>

#include "c_api/structs.hpp"
#include "tests/support/common.hpp"
#include "tests/support/gguf_builder.hpp"
#include "tests/support/system.hpp"

namespace hostmoe::test {
namespace {

// Programs have these compiled in. A struct may only gain fields after them, and must not end in padding.
static_assert(sizeof(hostmoe_error) == 2048);
static_assert(offsetof(hostmoe_backend_options, log_context) == 80);
static_assert(offsetof(hostmoe_projection, bias_count) == 64);
static_assert(offsetof(hostmoe_activation, alpha) == 20);
static_assert(offsetof(hostmoe_experts, activation) == 48);
static_assert(offsetof(hostmoe_layer_options, progress_context) == 48);
static_assert(offsetof(hostmoe_batch, skipped_experts) == 72);

class CApi : public testing::Test {
 protected:
  static constexpr Shape kShape{96, 64, 6, 2};

  Random random{9};
  Experts experts = random_experts(kShape, Format::q8_0, random);
  Workload work{kShape, 5, random};
  hostmoe_batch batch = c_batch(work.batch());
  CBackend backend = make_c_backend();
  hostmoe_error error{};

  testing::AssertionResult refused(hostmoe_status status, std::string_view fragment,
                                   hostmoe_status kind = HOSTMOE_INVALID_ARGUMENT) const {
    if (status == kind && std::strstr(error.message, std::string(fragment).c_str()) != nullptr) {
      return testing::AssertionSuccess();
    }
    return testing::AssertionFailure() << "status " << status << ": " << error.message;
  }

  std::vector<float> from_cpp(const LayerOptions& options = {}, const std::uint8_t* skipped = nullptr) const {
    Workload same = work;
    Batch same_batch = same.batch();
    same_batch.skipped_experts = skipped;
    Backend().load(experts, options).forward(same_batch);
    return same.output;
  }

  const std::vector<float>& from_c(const CLayer& layer) {
    EXPECT_EQ(hostmoe_layer_forward(layer.get(), &batch, &error), HOSTMOE_OK) << error.message;
    return work.output;
  }
};

TEST_F(CApi, PassesOnTheWholeDescription) {
  const std::vector<float> values(std::size_t{1} * kShape.experts * kShape.hidden, 0.25F);
  experts.down.bias = values;
  experts.up.scales = std::span(values).first(kShape.experts);
  experts.router_weight_on_input = true;
  using enum ActivationKind;
  for (const auto& [constant, activation] :
       {std::pair{HOSTMOE_SWIGLU, Activation{swiglu, 0.5F}},
        std::pair{HOSTMOE_SWIGLU_CAPPED, Activation{swiglu_capped, 0.5F}},
        std::pair{HOSTMOE_SWIGLU_OAI, Activation{swiglu_oai}}, std::pair{HOSTMOE_GEGLU, Activation{geglu}},
        std::pair{HOSTMOE_RELU2, Activation{relu2}}}) {
    CExperts described(experts);
    const hostmoe_activation given{sizeof given, constant, activation.limit, 0};
    described.experts.activation = &given;
    experts.activation = activation;
    if (!activation.gated()) {
      described.experts.gate = nullptr;
      experts.gate = {};
    }
    EXPECT_TRUE(same_bits(from_c(described.load(backend)), from_cpp())) << constant;
  }
}

// The table of activations is indexed by both the enumerators and the C constants.
TEST(Activations, TheTableIsInTheOrderOfEnumeratorsAndConstants) {
  const std::pair<int, std::string_view> constants[] = {{HOSTMOE_SWIGLU, "swiglu"},
                                                        {HOSTMOE_SWIGLU_CAPPED, "swiglu_capped"},
                                                        {HOSTMOE_SWIGLU_OAI, "swiglu_oai"},
                                                        {HOSTMOE_GEGLU, "geglu"},
                                                        {HOSTMOE_RELU2, "relu2"},
                                                        {HOSTMOE_SITU, "situ"},
                                                        {HOSTMOE_REGLU, "reglu"},
                                                        {HOSTMOE_GEGLU_ERF, "geglu_erf"},
                                                        {HOSTMOE_SILU, "silu"},
                                                        {HOSTMOE_RELU, "relu"},
                                                        {HOSTMOE_GELU, "gelu"},
                                                        {HOSTMOE_GELU_ERF, "gelu_erf"}};
  ASSERT_EQ(std::size(constants), std::size(detail::kActivations));
  for (const auto& [constant, name] : constants) {
    const Activation activation{static_cast<ActivationKind>(constant)};
    EXPECT_EQ(detail::kActivations[constant].kind, activation.kind) << name;
    EXPECT_EQ(detail::traits_of(activation.kind).name, name);
    EXPECT_EQ(activation.gated(), name.find("glu") != name.npos || name == "situ") << name;
  }
}

TEST_F(CApi, PassesOnOptionsAndTypes) {
  const std::array<std::int32_t, 1> left_out = {work.expert_ids[0]};
  auto options = blank<hostmoe_layer_options>();
  options.precise = 1;
  options.left_out = left_out.data();
  options.left_out_count = 1;
  const CLayer layer = CExperts(experts).load(backend, &options);
  EXPECT_EQ(hostmoe_layer_expert_count(layer.get()), kShape.experts);
  EXPECT_EQ(hostmoe_layer_hidden_size(layer.get()), kShape.hidden);

  const std::vector<std::int64_t> ids(work.expert_ids.begin(), work.expert_ids.end());
  std::array<std::uint8_t, kShape.experts> skipped{};
  skipped[ids[1]] = 1;
  batch.expert_ids = ids.data();
  batch.expert_ids_type = HOSTMOE_I64;
  batch.skipped_experts = skipped.data();
  const std::vector<float> expected = from_cpp({.precise = true, .left_out = {left_out[0]}}, skipped.data());
  EXPECT_TRUE(same_bits(from_c(layer), expected));

  std::vector<std::uint16_t> halves(expected.size());
  batch.output = halves.data();
  batch.output_type = HOSTMOE_BF16;
  from_c(layer);
  EXPECT_NEAR(std::bit_cast<float>(halves.back() << 16), expected.back(), std::abs(expected.back()) / 256);
}

TEST_F(CApi, StartsTheWorkersThatItIsAskedFor) {
  auto options = blank<hostmoe_backend_options>();
  options.threads = 3;
  options.unpinned = 1;
  backend.reset();
  const CBackend other = make_c_backend(&options);
  const std::vector<int> allowed = affinity_of(0);
  EXPECT_EQ(worker_affinities().count(allowed), 3);

  hostmoe_backend* none = other.get();
  options.isa = "z80";
  EXPECT_TRUE(refused(hostmoe_backend_create(&options, &none, &error), "z80", HOSTMOE_UNSUPPORTED));
  EXPECT_EQ(none, nullptr);
  options.isa = nullptr;
  options.cpu_count = 1;
  EXPECT_TRUE(refused(hostmoe_backend_create(&options, &none, &error), "cpus is NULL"));
}

// These have no effect that a test could see without timing, or without a larger machine or a GPU.
TEST_F(CApi, PassesOnTheBackendsOtherOptions) {
  auto options = blank<hostmoe_backend_options>();
  const BackendOptions usual = c_api::read(&options);
  EXPECT_TRUE(usual.pin && !usual.spin_budget && usual.ranks == 1 && usual.handoff == Handoff::automatic);

  const std::array<std::int32_t, 2> ids = {5, 3};
  options.cpus = options.nodes = ids.data();
  options.cpu_count = 2;
  options.node_count = 1;
  options.rank = 1;
  options.ranks = 4;
  options.handoff = HOSTMOE_HANDOFF_HOST_FUNCTIONS;
  options.spin_microseconds = HOSTMOE_NEVER_SPIN;
  const BackendOptions given = c_api::read(&options);
  EXPECT_EQ(given.cpus, (std::vector{5, 3}));
  EXPECT_EQ(given.nodes, std::vector{5});
  EXPECT_EQ(std::pair(given.rank, given.ranks), std::pair(1, 4));
  EXPECT_EQ(given.handoff, Handoff::host_functions);
  EXPECT_EQ(given.spin_budget, std::chrono::microseconds(0));
  options.spin_microseconds = 70;
  EXPECT_EQ(c_api::read(&options).spin_budget, std::chrono::microseconds(70));
}

TEST_F(CApi, LoadsFromACheckpoint) {
  const TemporaryFile file("c.gguf");
  GgufBuilder builder;
  builder.add_layer(2, experts);
  builder.write(file.path());
  hostmoe_checkpoint* checkpoint = nullptr;
  ASSERT_EQ(hostmoe_checkpoint_open(file.path().c_str(), &checkpoint, &error), HOSTMOE_OK) << error.message;
  std::size_t count = 0;
  EXPECT_EQ(hostmoe_checkpoint_layers(checkpoint, &count)[0], 2);
  EXPECT_EQ(count, 1);
  EXPECT_EQ(hostmoe_checkpoint_top_k(checkpoint), Checkpoint::open(file.path()).top_k().value_or(0));

  auto options = blank<hostmoe_layer_options>();
  options.layout = HOSTMOE_LAYOUT_IN_PLACE;
  const hostmoe_activation geglu{sizeof geglu, HOSTMOE_GEGLU, 0, 0};
  hostmoe_layer* layer = nullptr;
  EXPECT_TRUE(
      refused(hostmoe_layer_load_checkpoint(backend.get(), checkpoint, 7, nullptr, nullptr, &layer, &error), "7"));
  EXPECT_EQ(hostmoe_layer_load_checkpoint(backend.get(), checkpoint, 2, &geglu, &options, &layer, &error), HOSTMOE_OK);
  hostmoe_checkpoint_destroy(checkpoint);
  experts.activation.kind = ActivationKind::geglu;
  EXPECT_TRUE(same_bits(from_c({layer, hostmoe_layer_destroy}), from_cpp()));
}

TEST_F(CApi, ALayerSaysWhetherItIncludesTheRoutersScales) {
  const TemporaryFile file("gemma.gguf");
  const std::vector<float> scales(experts.count, 2);
  GgufBuilder builder;
  builder.add_layer(2, experts);
  builder.tensors["blk.2.ffn_down_exps.scale"] = {{scales.size()}, 0, std::as_bytes(std::span(scales))};
  for (const std::string architecture : {"gemma4", "qwen3moe"}) {
    builder.strings["general.architecture"] = architecture;
    builder.write(file.path());
    hostmoe_checkpoint* checkpoint = nullptr;
    hostmoe_layer* layer = nullptr;
    ASSERT_EQ(hostmoe_checkpoint_open(file.path().c_str(), &checkpoint, &error), HOSTMOE_OK);
    EXPECT_EQ(hostmoe_layer_load_checkpoint(backend.get(), checkpoint, 2, nullptr, nullptr, &layer, &error),
              HOSTMOE_OK);
    EXPECT_EQ(hostmoe_layer_includes_router_scales(layer) != 0, architecture == "gemma4");
    hostmoe_layer_destroy(layer);
    hostmoe_checkpoint_destroy(checkpoint);
  }
}

TEST_F(CApi, AFutureOutlivesItsLayerAndBackend) {
  CLayer layer = CExperts(experts).load(backend);
  hostmoe_future* good = nullptr;
  hostmoe_future* bad = nullptr;
  ASSERT_EQ(hostmoe_layer_submit(layer.get(), &batch, &good, &error), HOSTMOE_OK);
  Workload other(kShape, 1, random);
  other.expert_ids[0] = 99;
  const hostmoe_batch bad_batch = c_batch(other.batch());
  ASSERT_EQ(hostmoe_layer_submit(layer.get(), &bad_batch, &bad, &error), HOSTMOE_OK);

  backend.reset();
  EXPECT_TRUE(refused(hostmoe_layer_forward(layer.get(), &batch, &error), "shut down", HOSTMOE_SHUT_DOWN));
  layer.reset();
  EXPECT_TRUE(hostmoe_future_ready(good));
  EXPECT_EQ(hostmoe_future_wait(good, nullptr), HOSTMOE_OK);
  EXPECT_TRUE(same_bits(work.output, from_cpp()));
  EXPECT_TRUE(refused(hostmoe_future_wait(bad, &error), "is 99"));
}

TEST_F(CApi, FetchesAhead) {
  const CLayer layer = CExperts(experts).load(backend);
  const std::array<std::int32_t, 2> ids = {1, 99};
  EXPECT_EQ(hostmoe_layer_fetch(layer.get(), ids.data(), 1, &error), HOSTMOE_OK);
  EXPECT_TRUE(refused(hostmoe_layer_fetch(layer.get(), ids.data(), 2, &error), "no expert 99"));
  EXPECT_TRUE(refused(hostmoe_layer_fetch(layer.get(), nullptr, 1, &error), "experts"));
}

TEST_F(CApi, TakesARouterAndExpectations) {
  auto options = blank<hostmoe_backend_options>();
  options.spin_microseconds = 1000;
  const std::vector<float> weights(std::size_t{1} * experts.count * experts.hidden_size);
  auto projection = blank<hostmoe_projection>();
  projection.format = "f32";
  projection.data = weights.data();
  projection.data_bytes = sizeof(float) * weights.size();
  hostmoe_router router{sizeof router, experts.count, &projection, weights.data()};
  CExperts described(experts);
  described.experts.router = &router;
  for (const int setting : {HOSTMOE_LOOK_AHEAD_OFF, HOSTMOE_LOOK_AHEAD_ON}) {
    options.look_ahead = setting;
    const CBackend own = make_c_backend(&options);
    const CLayer layer = described.load(own);
    EXPECT_EQ(hostmoe_layer_expect(layer.get(), work.expert_ids.data(), 1, &error), HOSTMOE_OK);
    EXPECT_EQ(hostmoe_layer_forward(layer.get(), &batch, &error), HOSTMOE_OK);
    auto counters = blank<hostmoe_counters>();
    EXPECT_EQ(hostmoe_layer_counters(layer.get(), &counters, &error), HOSTMOE_OK);
    EXPECT_EQ(counters.look_ahead_hits, setting == HOSTMOE_LOOK_AHEAD_ON ? 1 : 0);
    EXPECT_TRUE(refused(hostmoe_layer_expect(layer.get(), nullptr, 1, &error), "experts"));
  }
  ++router.count;
  hostmoe_layer* layer = nullptr;
  EXPECT_TRUE(refused(hostmoe_layer_load(backend.get(), &described.experts, nullptr, &layer, &error), "router"));
}

TEST_F(CApi, ProgressCanCancelALoad) {
  int total_seen = 0;
  auto options = blank<hostmoe_layer_options>();
  options.progress_context = &total_seen;
  options.progress = [](void* context, std::int32_t, std::int32_t total) {
    return *static_cast<int*>(context) = total;
  };
  hostmoe_layer* layer = nullptr;
  const CExperts described(experts);
  EXPECT_EQ(hostmoe_layer_load(backend.get(), &described.experts, &options, &layer, &error), HOSTMOE_CANCELLED);
  EXPECT_EQ(total_seen, kShape.experts);
  EXPECT_EQ(layer, nullptr);
}

TEST_F(CApi, TakesALaterReleasesStructUnlessItSetsANewField) {
  const CLayer layer = CExperts(experts).load(backend);
  struct {
    hostmoe_batch known;
    std::int64_t added = 0;
  } later{batch};
  later.known.size = sizeof later;
  EXPECT_EQ(hostmoe_layer_forward(layer.get(), &later.known, &error), HOSTMOE_OK);
  later.added = 1;
  EXPECT_TRUE(refused(hostmoe_layer_forward(layer.get(), &later.known, &error), "does not have", HOSTMOE_UNSUPPORTED));
  batch.size = 0;
  EXPECT_TRUE(refused(hostmoe_layer_forward(layer.get(), &batch, &error), "sizeof"));
}

TEST_F(CApi, NamesTheBadArgument) {
  CExperts described(experts);
  const CLayer layer = described.load(backend);
  EXPECT_TRUE(refused(hostmoe_layer_forward(nullptr, &batch, &error), "layer is NULL"));
  EXPECT_TRUE(refused(hostmoe_layer_forward(layer.get(), nullptr, &error), "batch is NULL"));
  EXPECT_EQ(hostmoe_layer_forward(layer.get(), nullptr, nullptr), HOSTMOE_INVALID_ARGUMENT);
  EXPECT_TRUE(refused(hostmoe_backend_create(nullptr, nullptr, &error), "new handle is NULL"));
  batch.output_type = 6;
  EXPECT_TRUE(refused(hostmoe_layer_forward(layer.get(), &batch, &error), "output_type is 6"));
  batch.deferred_experts = 1;
  EXPECT_TRUE(refused(hostmoe_layer_forward(layer.get(), &batch, &error), "CUDA stream"));

  hostmoe_layer* none = nullptr;
  described.projections[1].format = "q9";
  EXPECT_TRUE(
      refused(hostmoe_layer_load(backend.get(), &described.experts, nullptr, &none, &error), "up: there is no"));
  described.experts.gate = nullptr;
  EXPECT_TRUE(refused(hostmoe_layer_load(backend.get(), &described.experts, nullptr, &none, &error), "gate is NULL"));
}

TEST_F(CApi, ALongMessageKeepsItsEndAndWholeCharacters) {
  for (std::string path : {"/", "/x"}) {
    for (int i = 0; i < 1500; ++i) path.insert(0, "é");
    std::string whole;
    try {
      Checkpoint::open(path);
    } catch (const Error& thrown) {
      whole = thrown.what();
    }
    hostmoe_checkpoint* none = nullptr;
    ASSERT_EQ(hostmoe_checkpoint_open(path.c_str(), &none, &error), HOSTMOE_BAD_FILE);
    EXPECT_TRUE(whole.ends_with(error.message));
    EXPECT_TRUE(std::string_view(error.message).starts_with("é"));
    EXPECT_GE(std::strlen(error.message), sizeof error.message - 2);
  }
}

TEST_F(CApi, ExpertsAreMappedDroppedLoadedCountedAndWrittenBack) {
  const CExperts described(experts);
  const std::array<std::int32_t, 6> map = {5, 4, 3, 2, 1, 0};
  auto options = blank<hostmoe_layer_options>();
  options.expert_map = map.data();
  options.expert_map_count = map.size();
  const CLayer layer = described.load(backend, &options);
  ASSERT_EQ(hostmoe_layer_drop_experts(layer.get(), map.data(), 3, &error), HOSTMOE_OK);
  ASSERT_EQ(hostmoe_layer_load_experts(layer.get(), &described.experts, map.data(), 1, &error), HOSTMOE_OK);
  ASSERT_EQ(hostmoe_layer_forward(layer.get(), &batch, &error), HOSTMOE_OK);
  EXPECT_TRUE(same_bits(work.output, from_cpp({.expert_map = {map.begin(), map.end()}, .left_out = {4, 3}})));

  std::array<std::uint64_t, 6> hits{};
  EXPECT_TRUE(refused(hostmoe_layer_expert_hits(layer.get(), hits.data(), 5, 0, &error), "expert count"));
  ASSERT_EQ(hostmoe_layer_expert_hits(layer.get(), hits.data(), hits.size(), 1, &error), HOSTMOE_OK);
  EXPECT_EQ(hits[3], std::ranges::count(work.expert_ids, 3));
  ASSERT_EQ(hostmoe_layer_expert_hits(layer.get(), hits.data(), hits.size(), 0, &error), HOSTMOE_OK);
  EXPECT_EQ(hits, decltype(hits){});
  auto counters = blank<hostmoe_counters>();
  ASSERT_EQ(hostmoe_layer_counters(layer.get(), &counters, &error), HOSTMOE_OK);
  EXPECT_EQ(counters.tokens, 5);

  std::array<std::vector<std::byte>, 2> codes;
  std::array copies = {blank<hostmoe_matrix_copy>(), blank<hostmoe_matrix_copy>()};
  for (std::size_t i = 0; i < copies.size(); ++i) {
    copies[i].expert = 5;
    copies[i].matrix = i == 0 ? HOSTMOE_UP : HOSTMOE_DOWN;
    ASSERT_EQ(hostmoe_layer_copy_bytes(layer.get(), &copies[i], &error), HOSTMOE_OK);
    codes[i].resize(copies[i].codes_bytes);
    copies[i].codes = codes[i].data();
  }
  hostmoe_future* future = nullptr;
  ASSERT_EQ(hostmoe_layer_write_experts(layer.get(), copies.data(), copies.size(), &future, &error), HOSTMOE_OK);
  EXPECT_EQ(hostmoe_future_wait_for(future, INT64_MAX), 1);
  ASSERT_EQ(hostmoe_future_wait(future, &error), HOSTMOE_OK);
  EXPECT_TRUE(std::ranges::equal(codes[0], experts.up.data.first(experts.up.data.size() / 6)));
  EXPECT_TRUE(std::ranges::equal(codes[1], experts.down.data.first(experts.down.data.size() / 6)));
}

TEST_F(CApi, ACheckpointGivesItsTensorsAndTheExpertsThatALayerLacks) {
  const TemporaryFile file("c.gguf");
  GgufBuilder builder;
  builder.add_layer(2, experts);
  builder.write(file.path());
  hostmoe_checkpoint* checkpoint = nullptr;
  ASSERT_EQ(hostmoe_checkpoint_open(file.path().c_str(), &checkpoint, &error), HOSTMOE_OK);
  std::map<std::string, std::size_t> sizes;
  const auto note = [](void* found, const hostmoe_tensor* tensor) {
    (*static_cast<decltype(sizes)*>(found))[tensor->name] = tensor->data_bytes;
  };
  EXPECT_EQ(hostmoe_checkpoint_tensors(checkpoint, 2, 1, note, &sizes, &error), HOSTMOE_OK);
  EXPECT_EQ(sizes["blk.2.ffn_up_exps.weight"], experts.up.data.size() / 6);

  const CLayer layer = CExperts(experts).load(backend);
  EXPECT_EQ(hostmoe_layer_drop_experts(layer.get(), work.expert_ids.data(), 2, &error), HOSTMOE_OK);
  EXPECT_EQ(hostmoe_layer_load_checkpoint_experts(layer.get(), checkpoint, 2, work.expert_ids.data(), 2, &error),
            HOSTMOE_OK);
  hostmoe_checkpoint_destroy(checkpoint);
  EXPECT_EQ(hostmoe_layer_forward(layer.get(), &batch, &error), HOSTMOE_OK);
  EXPECT_TRUE(same_bits(work.output, from_cpp()));
}

TEST_F(CApi, BackgroundCallsAddAreTracedAndAreCancelled) {
  const CLayer layer = CExperts(experts).load(backend);
  batch.background = batch.adds_to_output = 1;
  std::ranges::fill(work.output, 0.0F);
  ASSERT_EQ(hostmoe_backend_start_trace(backend.get(), &error), HOSTMOE_OK);
  for (int call = 0; call < 2; ++call) ASSERT_EQ(hostmoe_layer_forward(layer.get(), &batch, &error), HOSTMOE_OK);
  EXPECT_EQ(work.output[7], 2 * from_cpp()[7]);
  std::string trace;
  const auto keep = [](void* text, const char* json) { *static_cast<std::string*>(text) = json; };
  ASSERT_EQ(hostmoe_backend_stop_trace(backend.get(), keep, &trace, &error), HOSTMOE_OK);
  EXPECT_NE(trace.find("gate_up"), std::string::npos);

  // The last of so many long calls cannot have begun.
  Workload prompt(kShape, 20'000, random);
  batch = c_batch(prompt.batch());
  std::vector<hostmoe_future*> futures(2000);
  for (hostmoe_future*& future : futures)
    ASSERT_EQ(hostmoe_layer_submit(layer.get(), &batch, &future, &error), HOSTMOE_OK);
  EXPECT_EQ(hostmoe_future_cancel(futures.back(), &error), HOSTMOE_OK);
  EXPECT_EQ(hostmoe_future_ready(futures.back()), 1);
  EXPECT_EQ(hostmoe_backend_shut_down(backend.get(), 1, &error), HOSTMOE_OK);
  EXPECT_GT(std::ranges::count_if(
                futures, [](auto* future) { return hostmoe_future_wait(future, nullptr) == HOSTMOE_CANCELLED; }),
            1);
  auto counters = blank<hostmoe_counters>();
  ASSERT_EQ(hostmoe_backend_counters(backend.get(), &counters, &error), HOSTMOE_OK);
  EXPECT_EQ(counters.calls, 2002);
}

}  // namespace
}  // namespace hostmoe::test
