// The variables that stand in for the options of a load, and the loads to which they must not apply.
#include "hostmoe/hostmoe.h"
#include "settings/environment.hpp"
#include "tests/support/gguf_builder.hpp"
#include "tests/support/system.hpp"

namespace hostmoe::test {
namespace {

class LoadSettings : public testing::Test {
 protected:
  static constexpr Shape kShape{256, 256, 4, 2};

  // A layer's size and output tell apart all of the options that these tests use.
  std::pair<std::size_t, std::vector<float>> outcome(const Experts& experts, const LayerOptions& options = {}) {
    const Layer layer = backend_.load(experts, options);
    layer.forward(work_.batch());
    return {layer.weight_bytes(), work_.output};
  }

  // Only a checkpoint's weights may be kept in place by the environment.
  static Experts stored_in(const TemporaryFile& file, const Experts& experts) {
    GgufBuilder builder;
    builder.add_layer(0, experts);
    builder.write(file.path());
    return Checkpoint::open(file.path()).experts(0);
  }

  Matrices pack(const Projection& projection) { return backend_.pack(projection, kShape.experts, 256, 256); }
  std::ptrdiff_t notes_with(std::string_view words) const { return count_mentions(backend_.info().notes, words); }

  Random random_{1};
  Backend backend_{{.threads = 2, .layout_budget = 0}};  // The usual layout is then packed on every machine.
  Workload work_{kShape, 3, random_};
  Experts floats_ = random_experts(kShape, Format::f16, random_);
  Experts codes_ = random_experts(kShape, Format::iq2_xxs, random_);
  TemporaryFile file_{"settings.gguf"};
  Experts stored_ = stored_in(file_, floats_);
};

TEST_F(LoadSettings, EachVariableDoesWhatItsOptionDoesUnlessTheProgramInsists) {
  struct Case {
    const char* name;
    const char* value;
    const Experts& experts;
    LayerOptions option;
    bool FromEnvironment::*permission;
  };
  for (const Case& each :
       {Case{"HOSTMOE_PRECISE", "1", codes_, {.precise = true}, &FromEnvironment::precise},
        Case{"HOSTMOE_KERNELS", "onednn", codes_, {.kernels = Kernels::onednn}, &FromEnvironment::kernels},
        Case{"HOSTMOE_LAYOUT", "widened", codes_, {.layout = Layout::widened}, &FromEnvironment::layout},
        Case{"HOSTMOE_LAYOUT", "in_place", stored_, {.layout = Layout::in_place}, &FromEnvironment::layout},
        Case{"HOSTMOE_QUANTIZE", "4", floats_, {.quantize_bits = 4}, &FromEnvironment::quantize_bits}}) {
    const std::string setting = std::string(each.name) + "=" + each.value;
    SCOPED_TRACE(setting);
    const auto usual = outcome(each.experts);
    const auto asked = outcome(each.experts, each.option);
    ASSERT_NE(usual, asked);
    const Variable variable(each.name, each.value);
    EXPECT_EQ(outcome(each.experts), asked);
    LayerOptions insisting;
    insisting.from_environment.*each.permission = false;
    EXPECT_EQ(outcome(each.experts, insisting), usual);
    EXPECT_EQ(notes_with("the environment has " + setting), 1);
    EXPECT_EQ(count_mentions(Backend({.threads = 1}).info().notes, setting), 1);
  }
}

TEST_F(LoadSettings, AnOptionWinsOverItsVariable) {
  const LayerOptions options{.kernels = Kernels::builtin, .layout = Layout::widened, .quantize_bits = 8};
  const auto asked = outcome(floats_, options);
  const Variable kernels("HOSTMOE_KERNELS", "onednn");
  const Variable layout("HOSTMOE_LAYOUT", "in_place");
  const Variable bits("HOSTMOE_QUANTIZE", "4");
  EXPECT_EQ(outcome(floats_, options), asked);
}

TEST_F(LoadSettings, ArraysThatTheProgramMayFreeOrChangeAreCopiedAllTheSame) {
  const auto usual = outcome(floats_);
  const Variable layout("HOSTMOE_LAYOUT", "in_place");
  std::vector<std::byte> own(floats_.down.data.begin(), floats_.down.data.end());
  Experts borrowed = floats_;
  borrowed.down.data = own;
  const Layer layer = backend_.load(borrowed);
  const Matrices matrices = pack(borrowed.down);
  std::ranges::fill(own, std::byte{});
  layer.forward(work_.batch());
  EXPECT_EQ(work_.output, usual.second);
  EXPECT_TRUE(std::ranges::equal(matrices.unpack(0), floats_.down.data.first(256 * 256 * 2)));
  EXPECT_EQ(notes_with("passed over HOSTMOE_LAYOUT=in_place"), 2);
}

TEST_F(LoadSettings, ACheckpointDoesNotVouchForArraysInPlaceOfItsProjections) {
  const auto usual = outcome(floats_);
  const Variable layout("HOSTMOE_LAYOUT", "in_place");
  Experts mixed = stored_;
  for (Projection Experts::*projection : {&Experts::gate, &Experts::up, &Experts::down}) {
    mixed.*projection = floats_.*projection;
    EXPECT_EQ(outcome(mixed), usual);
  }
}

TEST_F(LoadSettings, MatricesStillGiveTheirRowsBack) {
  const Variable layout("HOSTMOE_LAYOUT", "widened");
  const std::vector<std::byte> rows = pack(codes_.up).unpack(0);
  EXPECT_TRUE(std::ranges::equal(rows, codes_.up.data.first(rows.size())));
  EXPECT_EQ(notes_with("the environment has HOSTMOE_LAYOUT=widened"), 1);
}

TEST_F(LoadSettings, QuantizingAndStayingInPlaceNeverCollide) {
  const auto quantized = outcome(floats_, {.quantize_bits = 8});
  const auto in_place = outcome(floats_, {.layout = Layout::in_place});
  const Variable layout("HOSTMOE_LAYOUT", "in_place");
  EXPECT_EQ(outcome(floats_, {.quantize_bits = 8}), quantized);
  const Variable bits("HOSTMOE_QUANTIZE", "8");
  EXPECT_EQ(outcome(floats_, {.layout = Layout::in_place}), in_place);
  EXPECT_EQ(count_mentions(Backend({.threads = 1}).info().notes, "passed over"), 0);
  EXPECT_EQ(outcome(stored_), in_place);
  EXPECT_EQ(notes_with("passed over HOSTMOE_QUANTIZE=8"), 1);
  EXPECT_EQ(outcome(floats_), quantized);
}

TEST_F(LoadSettings, MatricesAndTheLayersThatShareThemGiveTheSameBitsInAnyEnvironment) {
  for (const Experts* experts : {&floats_, &codes_}) {
    const auto usual = outcome(*experts).second;
    for (const char* name : {"packed", "in_place", "widened"}) {
      const Variable layout("HOSTMOE_LAYOUT", name);
      const Variable bits("HOSTMOE_QUANTIZE", "4");
      Experts sharing = *experts;
      for (Projection* projection : {&sharing.gate, &sharing.up, &sharing.down})
        *projection = pack(*projection).projection();
      EXPECT_EQ(outcome(sharing).second, usual) << name;
    }
  }
}

TEST_F(LoadSettings, EveryCombinationLoadsAndComputesAnOddLayer) {
  const Shape shape = odd_shape(Format::bf16);
  const Experts experts = random_experts(shape, Format::bf16, random_);
  Workload work(shape, 3, random_);
  for (const std::string_view layout_name : settings::kLayouts) {
    for (const std::string_view kernels_name : settings::kKernels) {
      for (const char* precision : {"0", "1"}) {
        const Variable layout("HOSTMOE_LAYOUT", std::string(layout_name).c_str());
        const Variable kernels("HOSTMOE_KERNELS", std::string(kernels_name).c_str());
        const Variable precise("HOSTMOE_PRECISE", precision);
        const Variable bits("HOSTMOE_QUANTIZE", "8");
        backend_.load(experts).forward(work.batch());
        EXPECT_LT(work.error(experts), 0.04) << layout_name << ", " << kernels_name << ", " << precision;
      }
    }
  }
}

TEST_F(LoadSettings, ReachTheCInterface) {
  const auto quantized = outcome(floats_, {.quantize_bits = 4}).second;
  const Variable bits("HOSTMOE_QUANTIZE", "4");
  const auto describe = [](const Projection& from) {
    hostmoe_projection projection{};
    projection.size = sizeof projection;
    projection.format = "f16";
    projection.data = from.data.data();
    projection.data_bytes = from.data.size();
    return projection;
  };
  const std::array projections{describe(floats_.gate), describe(floats_.up), describe(floats_.down)};
  hostmoe_experts experts{};
  experts.size = sizeof experts;
  experts.count = kShape.experts;
  experts.hidden_size = experts.intermediate_size = 256;
  experts.gate = projections.data();
  experts.up = &projections[1];
  experts.down = &projections[2];
  std::vector<float> output(quantized.size());
  hostmoe_batch batch{};
  batch.size = sizeof batch;
  batch.tokens = work_.tokens;
  batch.top_k = kShape.top_k;
  batch.hidden_states = work_.hidden_states.data();
  batch.expert_ids = work_.expert_ids.data();
  batch.router_weights = work_.router_weights.data();
  batch.output = output.data();

  hostmoe_backend* backend = nullptr;
  hostmoe_layer* layer = nullptr;
  EXPECT_EQ(hostmoe_backend_create(nullptr, &backend, nullptr), HOSTMOE_OK);
  EXPECT_EQ(hostmoe_layer_load(backend, &experts, nullptr, &layer, nullptr), HOSTMOE_OK);
  EXPECT_EQ(hostmoe_layer_forward(layer, &batch, nullptr), HOSTMOE_OK);
  hostmoe_layer_destroy(layer);
  hostmoe_backend_destroy(backend);
  EXPECT_EQ(output, quantized);
}

}  // namespace
}  // namespace hostmoe::test
