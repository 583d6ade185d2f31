// ggml as the outside authority on the formats, and as the yardstick for the error that users accept today.
#include <ggml-cpu.h>
#include <ggml.h>

#include <cmath>

#include "checkpoint/gguf/header.hpp"
#include "fixtures/reference.hpp"
#include "kernels/registry.hpp"
#include "tests/support/common.hpp"

namespace hostmoe::test {
namespace {

using Context = std::unique_ptr<ggml_context, decltype(&ggml_free)>;

ggml_type ggml_type_of(Format format) {
  for (int type = 0; type < GGML_TYPE_COUNT; ++type) {
    const char* name = ggml_get_type_traits(static_cast<ggml_type>(type))->type_name;
    if (name != nullptr && find_format(name) == format) return static_cast<ggml_type>(type);
  }
  throw Error(ErrorKind::other, "ggml has no such type");
}

std::vector<Format> gguf_formats() {
  std::vector<Format> formats;
  for (std::uint32_t type = 0; type < checkpoint::kGgmlTypes; ++type) {
    if (const auto format = find_format(checkpoint::ggml_type_name(type))) formats.push_back(*format);
  }
  return formats;
}

TEST(Ggml, TypeIdsHaveTheSameNames) {
  for (std::uint32_t type = 0; type < checkpoint::kGgmlTypes; ++type) {
    if (ggml_blck_size(static_cast<ggml_type>(type)) == 0) continue;
    EXPECT_STRCASEEQ(checkpoint::ggml_type_name(type).c_str(), ggml_type_name(static_cast<ggml_type>(type)));
  }
}

TEST(Ggml, DecodersAgreeBitForBitOnRandomBytes) {
  constexpr int kColumns = 1 << 21;
  Random random(1);
  for (const Format format : gguf_formats()) {
    const ggml_type type = ggml_type_of(format);
    ASSERT_EQ(row_bytes(format, kColumns), ggml_row_size(type, kColumns));
    std::vector<std::byte> bytes(row_bytes(format, kColumns));
    for (std::byte& byte : bytes) byte = static_cast<std::byte>(random());
    std::vector<float> ours(kColumns);
    std::vector<float> theirs(kColumns);
    kernels::format_info(format).decode_row(bytes.data(), kColumns, ours.data());
    if (type == GGML_TYPE_F32) {
      std::memcpy(theirs.data(), bytes.data(), bytes.size());
    } else {
      ggml_get_type_traits(type)->to_float(bytes.data(), theirs.data(), kColumns);
    }
    for (std::vector<float>* values : {&ours, &theirs})
      std::ranges::replace_if(
          *values, [](float x) { return std::isnan(x); }, NAN);
    EXPECT_TRUE(same_bits(ours, theirs)) << format_name(format);
  }
}

// Normal weights through ggml's quantizer, and the layer as llama.cpp builds it.
class GgmlLayer {
 public:
  GgmlLayer(Shape shape, Format format, Random& random)
      : gate_(weights(format, shape.hidden, shape.intermediate, shape.experts, random)),
        up_(weights(format, shape.hidden, shape.intermediate, shape.experts, random)),
        down_(weights(format, shape.intermediate, shape.hidden, shape.experts, random)) {
    const auto view = [format](const ggml_tensor* tensor) {
      return Projection{format, {static_cast<const std::byte*>(tensor->data), ggml_nbytes(tensor)}};
    };
    experts = {shape.experts, shape.hidden, shape.intermediate, view(gate_), view(up_), view(down_)};
  }

  void forward(Workload& work) const {
    const Context scratch(ggml_init({std::size_t{64} << 20, nullptr, false}), ggml_free);
    ggml_context* ctx = scratch.get();
    const auto filled = [](ggml_tensor* tensor, const auto& values) {
      std::memcpy(tensor->data, values.data(), ggml_nbytes(tensor));
      return tensor;
    };
    const Shape shape = work.shape;
    ggml_tensor* x = filled(ggml_new_tensor_3d(ctx, GGML_TYPE_F32, shape.hidden, 1, work.tokens), work.hidden_states);
    ggml_tensor* ids = filled(ggml_new_tensor_2d(ctx, GGML_TYPE_I32, shape.top_k, work.tokens), work.expert_ids);
    ggml_tensor* middle =
        ggml_swiglu_split(ctx, ggml_mul_mat_id(ctx, gate_, x, ids), ggml_mul_mat_id(ctx, up_, x, ids));
    ggml_tensor* each = ggml_mul_mat_id(ctx, down_, middle, ids);
    ggml_cgraph* graph = ggml_new_graph(ctx);
    ggml_build_forward_expand(graph, each);
    ASSERT_EQ(ggml_graph_compute_with_ctx(ctx, graph, 1), GGML_STATUS_SUCCESS);
    std::ranges::fill(work.output, 0.0F);
    for (int route = 0; route < work.tokens * shape.top_k; ++route) {
      for (int i = 0; i < shape.hidden; ++i) {
        work.output[route / shape.top_k * shape.hidden + i] +=
            work.router_weights[route] * static_cast<const float*>(each->data)[route * shape.hidden + i];
      }
    }
  }

  Experts experts;

 private:
  ggml_tensor* weights(Format format, int columns, int rows, int count, Random& random) {
    ggml_tensor* tensor = ggml_new_tensor_3d(model_.get(), ggml_type_of(format), columns, rows, count);
    // Searching a codebook would take minutes.
    if (const kernels::FormatInfo& info = kernels::format_info(format); info.wide_index != info.index) {
      std::ranges::copy(fixtures::random_rows(info, std::size_t{1} * rows * count, columns, random),
                        static_cast<std::byte*>(tensor->data));
      return tensor;
    }
    std::normal_distribution<float> normal(0, 1 / std::sqrt(static_cast<float>(columns)));
    std::vector<float> values(ggml_nelements(tensor));
    for (float& value : values) value = normal(random);
    ggml_quantize_chunk(tensor->type, values.data(), tensor->data, 0, std::int64_t{rows} * count, columns, nullptr);
    return tensor;
  }

  Context model_{ggml_init({std::size_t{96} << 20, nullptr, false}), ggml_free};
  ggml_tensor* gate_;
  ggml_tensor* up_;
  ggml_tensor* down_;
};

class GgmlErrorTest : public testing::TestWithParam<Format> {};

TEST_P(GgmlErrorTest, OurErrorIsAtMostATenthAboveGgmls) {
  const Shape shape{2048, 768, 4, 2};
  Random random(2);
  const GgmlLayer theirs(shape, GetParam(), random);
  for (const bool outliers : {false, true}) {
    Workload work(shape, 24, random);
    // A few channels far above the rest, in every token, as in trained models.
    for (std::size_t i = 0; outliers && i < work.hidden_states.size(); ++i) {
      if (i % shape.hidden % 300 == 17) work.hidden_states[i] *= 50;
    }
    theirs.forward(work);
    const std::vector<double> expected = work.expected(theirs.experts);
    const double their_error = fixtures::relative_error(work.output, expected);
    ASSERT_LT(their_error, 0.1);
    for (const std::string& isa : usable_isas()) {
      Backend backend({.isa = isa});
      backend.load(theirs.experts).forward(work.batch());
      const double our_error = fixtures::relative_error(work.output, expected);
      std::cout << format_name(GetParam()) << (outliers ? ", outliers, " : ", ") << isa << ": " << our_error
                << ", ggml " << their_error << '\n';
      EXPECT_LE(our_error, 1.1 * their_error) << isa;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, GgmlErrorTest, testing::ValuesIn(gguf_formats()), testing::PrintToStringParamName());

}  // namespace
}  // namespace hostmoe::test
