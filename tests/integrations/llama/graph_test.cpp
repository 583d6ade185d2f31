// The plug-in against ggml's own CPU backend, on single layers.
#include <dlfcn.h>
#include <fcntl.h>
#include <ggml-cpu.h>
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <sys/wait.h>

#include <cmath>
#include <future>

#include "tests/integrations/llama/graphs.hpp"
#include "tests/support/system.hpp"

namespace hostmoe::test {
namespace {

constexpr double kFloatLimit = 1e-5;

// `products` is 0 where the layer must run as one call.
void expect_agreement(const Design& design, int products, double limit = kFloatLimit,
                      const std::string& observed = "") {
  const Model stock(design, false);
  const Model ours(design, true);
  for (const int tokens : {1, 3, 70}) {
    const Outcome outcome = ours.run(tokens, observed);
    EXPECT_LE(difference(outcome, stock.run(tokens)), limit) << tokens << " tokens";
    EXPECT_EQ(outcome.whole_layers, products == 0 ? 1 : 0) << tokens << " tokens";
    EXPECT_EQ(outcome.single_products, products) << tokens << " tokens";
  }
}

auto capped(float gate_limit, float up_limit) {
  return [=](ggml_context* context, Tensor gate, Tensor up) {
    return ggml_mul(context, ggml_clamp(context, ggml_silu(context, gate), -INFINITY, gate_limit),
                    ggml_clamp(context, up, -up_limit, up_limit));
  };
}

auto situ(float gate_cap, float up_cap) {
  return [=](ggml_context* context, Tensor gate, Tensor up) {
    const auto capped = [&](Tensor x, float cap) {
      return ggml_scale(context, ggml_tanh(context, ggml_scale(context, x, 1 / cap)), cap);
    };
    return ggml_mul(context, ggml_mul(context, capped(gate, gate_cap), ggml_sigmoid(context, gate)),
                    up_cap > 0 ? capped(up, up_cap) : up);
  };
}

Tensor oai(ggml_context* context, Tensor gate, Tensor up) { return ggml_swiglu_oai(context, gate, up, 1.5F, 0.8F); }

TEST(WholeLayer, RunsAsOneCallWithEachActivation) {
  expect_agreement({}, 0);
  expect_agreement({.activation = oai}, 0);
  expect_agreement({.activation = capped(0.5F, 0.5F)}, 0);
  expect_agreement(
      {.activation = [](auto* context, auto gate, auto up) { return ggml_swiglu_clamp(context, gate, up, 0.5F); }}, 0);
  expect_agreement(
      {.gated = false,
       .activation = [](auto* context, auto, auto up) { return ggml_sqr(context, ggml_relu(context, up)); }},
      0);
  expect_agreement({.activation = ggml_geglu_split}, 0, 1e-3);  // ggml looks GELU up in a table of fp16
  expect_agreement({.activation = ggml_geglu_erf_split}, 0);
  expect_agreement({.activation = ggml_reglu_split}, 0);
  for (const auto function : {ggml_silu, ggml_relu, ggml_gelu}) {
    expect_agreement(
        {.gated = false, .activation = [=](auto* context, auto, auto up) { return function(context, up); }}, 0, 1e-3);
  }
  expect_agreement({.activation = situ(0.5F, 0.8F)}, 0);
  expect_agreement({.merged = true, .activation = situ(4, 0)}, 0);
}

TEST(WholeLayer, RunsAsOneCallWithScalesBiasesAndMergedWeights) {
  for (int choice = 1; choice < 8; ++choice) {
    SCOPED_TRACE(choice);
    expect_agreement({.merged = (choice & 1) != 0, .scaled = (choice & 2) != 0, .biased = (choice & 4) != 0}, 0);
  }
  expect_agreement(
      {.merged = true, .activation = [](auto* context, auto gate, auto up) { return oai(context, up, gate); }}, 0);
}

TEST(WholeLayer, SumsOnlyTheSlotsThatTheGraphDoes) {
  expect_agreement({.slots = kExperts, .summed_slots = 2}, 0);  // llama.cpp's warm-up
  expect_agreement({.slots = 1, .summed_slots = 1}, 0);
  expect_agreement({.scaled = true, .weight_on_input = true, .slots = 1, .summed_slots = 1}, 0);  // Llama 4
}

TEST(WholeLayer, RunsAsOneCallWhenDownsInputIsRescaled) {
  expect_agreement({.rescaled = true}, 0);
  expect_agreement({.scaled = true, .biased = true, .rescaled = true}, 0);
}

TEST(Settings, PrecisionAndKernelsReachWholeLayersAndSingleProducts) {
  for (const bool lora : {false, true}) {
    const auto values = [&] { return Model({.type = GGML_TYPE_Q8_0, .lora = lora}, true).run(3).values; };
    const std::vector<float> usual = values();
    for (const auto& [name, value] : {std::pair{"HOSTMOE_PRECISE", "1"}, std::pair{"HOSTMOE_KERNELS", "onednn"}}) {
      const Variable variable(name, value);
      EXPECT_NE(values(), usual) << name;
    }
  }
}

TEST(Settings, QuantizedWeightsComputeButAreNotHandedBackAsFloats) {
  const Variable variable("HOSTMOE_QUANTIZE", "8");
  testing::internal::CaptureStderr();
  const Model ours({}, true);
  const double error = difference(ours.run(3), Model({}, false).run(3));
  EXPECT_TRUE(testing::internal::GetCapturedStderr().find("packed and quantized to 8 bits") != std::string::npos);
  EXPECT_GT(error, 1e-3);
  EXPECT_LT(error, 0.04);
  float weight = 0;
  EXPECT_ANY_THROW(ggml_backend_tensor_get(ours.tensor("ffn_up_exps.weight"), &weight, 0, sizeof weight));
}

TEST(Threads, AnyNumberOfGgmlsGivesTheSameBitsAndWakesNoWorker) {
  Model ours({.type = GGML_TYPE_Q8_0}, true);
  const Outcome first = ours.run(9);
  expect_workers_to_fall_silent();
  const std::vector<std::string> before = worker_activity();
  for (const int threads : {1, 2, 3, 17}) {
    ours.design.threads = threads;
    EXPECT_TRUE(same_bits(ours.run(9).values, first.values)) << threads;
  }
  EXPECT_EQ(worker_activity(), before);
}

// ggml's threads keep our barrier of an aborted graph, and must not use it in the next, whatever its thread count.
TEST(Threads, AStockGraphMayFollowOneOfOursThatWasAborted) {
  Model stock({.threads = 1}, false);
  const Outcome expected = stock.run(3);
  for (const int threads : {2, 3, 2}) {
    EXPECT_EQ(Model({.aborts = true, .threads = 3}, true).run(3).status, GGML_STATUS_ABORTED);
    stock.design.threads = threads;
    EXPECT_LE(difference(stock.run(3), expected), kFloatLimit);
  }
}

TEST(Threads, WorkersThatTheUserHasPlacedComputeInstead) {
  const Variable variable("HOSTMOE_THREADS", "3");
  expect_agreement({}, 0);
  expect_agreement({.activation = capped(0.5F, 0.7F)}, 3);
  const Model ours({.threads = 1}, true);
  (void)ours.run(1);
  expect_workers_to_fall_silent();
  const std::vector<std::string> before = worker_activity();
  (void)ours.run(70);
  EXPECT_EQ(worker_folders().size(), 3);
  EXPECT_NE(worker_activity(), before);
}

TEST(OtherGraphs, RunProductByProduct) {
  expect_agreement({.activation = ggml_geglu_quick_split}, 3, 1e-3);
  expect_agreement({.activation = capped(0.5F, 0.7F)}, 3);
  expect_agreement({.weight_on_input = true}, 3);
  expect_agreement({.scaled = true, .biased = true, .lora = true}, 3);
  expect_agreement({.merged = true, .biased = true, .lora = true}, 2);
  const auto through_the_cpu = [](ggml_context* context, Tensor gate, Tensor up) {
    return ggml_rms_norm(context, ggml_swiglu_split(context, gate, up), 1e-6F);
  };
  expect_agreement({.activation = through_the_cpu}, 3);
}

TEST(OtherGraphs, WriteEveryStepThatSomethingElseReads) {
  for (const char* step : {"up", "activated", "down", "weighted"}) {
    SCOPED_TRACE(step);
    const int products = step == std::string("up") || step == std::string("activated") ? 3 : 0;
    const auto reads_it = [&](ggml_context* context, Tensor sum) {
      return ggml_add(context, sum,
                      ggml_sum(context, ggml_sqr(context, ggml_scale(context, ggml_get_tensor(context, step), 0.01F))));
    };
    expect_agreement({.epilogue = reads_it}, products);
    const auto marks_it = [&](ggml_context* context, Tensor sum) {
      ggml_set_output(ggml_get_tensor(context, step));
      return sum;
    };
    expect_agreement({.epilogue = marks_it}, products);
    expect_agreement({}, products, kFloatLimit, step);
  }
}

TEST(OtherGraphs, MayAlternateWithWholeLayersOnTheSameWeights) {
  Model stock({}, false);
  Model ours({}, true);
  for (const Design& design :
       {Design{}, Design{.lora = true}, Design{.biased = true, .activation = oai}, Design{.scaled = true}, Design{}}) {
    stock.design = ours.design = design;
    EXPECT_LE(difference(ours.run(4), stock.run(4)), kFloatLimit);
  }
}

TEST(Ids, MinusOneAddsNothingAndOthersOutOfRangeFail) {
  for (const bool lora : {false, true}) {
    const Design design{.biased = true, .lora = lora};
    const Model ours(design, true);
    EXPECT_LE(difference(ours.run(2, "", -1), Model(design, false).run(2, "", -1)), kFloatLimit);
    if (lora) continue;  // ggml computes a LoRA's products, and aborts for such an id.
    testing::internal::CaptureStderr();
    EXPECT_EQ(ours.run(2, "", 99).status, GGML_STATUS_FAILED);
    const std::string said = testing::internal::GetCapturedStderr();
    EXPECT_NE(said.find("is 99"), std::string::npos) << said;
  }
}

// Each side rounds its activations, and is up to 2% from the truth.
TEST(Types, QuantizedOnesAgreeWithinTheirRounding) {
  for (const ggml_type type : {GGML_TYPE_Q4_K, GGML_TYPE_Q6_K, GGML_TYPE_MXFP4, GGML_TYPE_NVFP4, GGML_TYPE_Q1_0,
                               GGML_TYPE_Q2_0, GGML_TYPE_TQ1_0, GGML_TYPE_TQ2_0, GGML_TYPE_F8_E4M3}) {
    SCOPED_TRACE(ggml_type_name(type));
    expect_agreement({.type = type}, 0, 0.03);
    expect_agreement({.type = type, .merged = true, .activation = ggml_geglu_quick_split}, 2, 0.03);
  }
}

TEST(Types, FewTokensOfFloatsInPlaceAreLeftToGgmlUnlessAvx2HoldsItBack) {
  testing::internal::CaptureStderr();
  (void)Model({}, true).run(70);
  const bool is_on_avx2 = testing::internal::GetCapturedStderr().find("on avx2,") != std::string::npos;
  for (const ggml_type type : {GGML_TYPE_F16, GGML_TYPE_BF16, GGML_TYPE_F32}) {
    const Model stock({.type = type}, false);
    const Model ours({.type = type}, true, Loading::no_repack);
    for (const int tokens : {1, 70, 1}) {
      const bool is_taken = tokens > 1 || (is_on_avx2 && type != GGML_TYPE_F32);
      const Outcome outcome = ours.run(tokens);
      EXPECT_EQ(outcome.whole_layers, is_taken ? 1 : 0);
      EXPECT_LE(difference(outcome, stock.run(tokens)), is_taken ? 0.03 : 0);
    }
  }
}

TEST(Types, FloatsThatMayBeRepackedArePacked) {
  for (const ggml_type type : {GGML_TYPE_F16, GGML_TYPE_BF16}) {
    const Outcome outcome = Model({.type = type}, true).run(1);
    EXPECT_EQ(outcome.whole_layers, 1);
    EXPECT_LE(difference(outcome, Model({.type = type}, false).run(1)), 0.01);
  }
}

TEST(Loader, NoRepackWithoutAGpuForbidsACopyWhateverItWouldGain) {
  const Variable variable("HOSTMOE_ISA", "sse4");  // A copy gains most there.
  testing::internal::CaptureStderr();
  (void)Model({.type = GGML_TYPE_IQ3_S}, true, Loading::no_repack).run(70);
  EXPECT_TRUE(testing::internal::GetCapturedStderr().ends_with("compute the experts in place\n"));
}

TEST(Types, AllAreLeftToGgmlWhereOnlyThePortableKernelsRun) {
  const Variable variable("HOSTMOE_ISA", "portable");
  testing::internal::CaptureStderr();
  const Outcome outcome = Model({.type = GGML_TYPE_Q6_K}, true, Loading::no_repack).run(70);
  EXPECT_TRUE(testing::internal::GetCapturedStderr().starts_with("hostmoe: off, since ggml is faster"));
  EXPECT_EQ(outcome.whole_layers + outcome.single_products, 0);
  EXPECT_TRUE(same_bits(outcome.values, Model({.type = GGML_TYPE_Q6_K}, false).run(70).values));
}

#ifdef __x86_64__
TEST(Types, OnSse4GgmlKeepsWhatItIsFasterFor) {
  const Variable variable("HOSTMOE_ISA", "sse4");
  const auto expect_layers = [](ggml_type type, Loading loading, int tokens, int layers) {
    SCOPED_TRACE(testing::Message() << ggml_type_name(type) << ", " << tokens << " tokens");
    const Outcome outcome = Model({.type = type}, true, loading).run(tokens);
    EXPECT_EQ(outcome.whole_layers, layers);
    EXPECT_LE(difference(outcome, Model({.type = type}, false).run(tokens)), layers == 0 ? 0 : 0.03);
  };
  expect_layers(GGML_TYPE_Q6_K, Loading::as_usual, 1, 1);
  expect_layers(GGML_TYPE_Q6_K, Loading::no_repack, 1, 0);
  expect_layers(GGML_TYPE_Q6_K, Loading::no_repack, 70, 1);
  expect_layers(GGML_TYPE_BF16, Loading::as_usual, 70, 1);
  expect_layers(GGML_TYPE_F16, Loading::as_usual, 70, 0);
  expect_layers(GGML_TYPE_F32, Loading::as_usual, 70, 0);
  expect_layers(GGML_TYPE_F8_E4M3, Loading::as_usual, 70, 0);
}
#endif

// Zeros are valid in every type, and need no slow search for their codes.
TEST(Types, EveryOneThatGgmlMultipliesByIsTaken) {
  for (int index = 0; index < GGML_TYPE_COUNT; ++index) {
    const auto type = static_cast<ggml_type>(index);
    if (ggml_get_type_traits_cpu(type)->vec_dot == nullptr) continue;
    EXPECT_EQ(Model({.type = type, .has_zero_weights = true}, true).run(70).whole_layers, 1) << ggml_type_name(type);
  }
}

bool is_readable(Tensor tensor) {
  std::byte byte{};
  const iovec to{&byte, 1};
  const iovec from{static_cast<std::byte*>(tensor->data) + ggml_nbytes(tensor) / 2, 1};
  return process_vm_readv(getpid(), &to, 1, &from, 1, 0) == 1;
}

TEST(Buffer, LosesItsCopyOnlyOfExpertsThatMayBeRepacked) {
  for (const Loading loading : {Loading::as_usual, Loading::no_repack}) {
    const Model ours({}, true, loading);
    EXPECT_EQ(ours.run(9).whole_layers, 1);
    EXPECT_EQ(is_readable(ours.tensor("ffn_up_exps.weight")), loading == Loading::no_repack);
  }
}

// Puts a file's pages in place of a tensor's, as if llama.cpp had mapped it. A second mapping adds to the model's size.
class AsIfMapped {
 public:
  AsIfMapped(Tensor tensor, std::size_t further_bytes) : further_bytes_(further_bytes + kPage) {
    auto* first = static_cast<std::byte*>(tensor->data);
    first += -reinterpret_cast<std::uintptr_t>(first) % kPage;
    pages_ = {first, (static_cast<std::byte*>(tensor->data) + ggml_nbytes(tensor) - first) / kPage * kPage};
    EXPECT_EQ(write(file_, pages_.data(), pages_.size()), std::ssize(pages_));
    const int reader = open(("/proc/self/fd/" + std::to_string(file_)).c_str(), O_RDONLY);
    EXPECT_EQ(mmap(first, pages_.size(), PROT_READ, MAP_SHARED | MAP_FIXED, reader, 0), first);
    further_ = mmap(nullptr, further_bytes_, PROT_READ, MAP_SHARED, reader, 0);
    close(reader);
  }
  AsIfMapped(const AsIfMapped&) = delete;
  AsIfMapped& operator=(const AsIfMapped&) = delete;
  ~AsIfMapped() {
    munmap(further_, further_bytes_);
    EXPECT_NE(
        mmap(pages_.data(), pages_.size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0),
        MAP_FAILED);
    close(file_);
  }

 private:
  inline static const std::size_t kPage = sysconf(_SC_PAGESIZE);
  int file_ = memfd_create("model", 0);
  std::span<std::byte> pages_;
  std::size_t further_bytes_;
  void* further_;
};

TEST(Buffer, OfAMappedModelThatExceedsTheMemoryIsComputedInPlace) {
  for (const bool fits : {true, false}) {
    const Model ours({}, true);
    const AsIfMapped mapped(ours.tensor("ffn_up_exps.weight"),
                            fits ? 0 : 2 * sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
    testing::internal::CaptureStderr();
    const Outcome outcome = ours.run(9);
    EXPECT_EQ(testing::internal::GetCapturedStderr().find("in place for lack of memory") == std::string::npos, fits);
    EXPECT_LE(difference(outcome, Model({}, false).run(9)), kFloatLimit);
    EXPECT_EQ(outcome.single_products, fits ? 0 : 3);  // The other two tensors are packed either way.
  }
}

TEST(Buffer, GetsItsCopyBackForANodeOfGgmlsThatReadsIt) {
  Model stock({}, false);
  Model ours({}, true);
  (void)ours.run(1);
  for (Model* model : {&stock, &ours}) {
    model->design.epilogue = [model](ggml_context* context, Tensor sum) {
      return ggml_add(context, sum, ggml_sum(context, model->tensor("ffn_up_exps.weight")));
    };
  }
  for (int again = 0; again < 2; ++again) EXPECT_LE(difference(ours.run(3), stock.run(3)), kFloatLimit);
}

std::vector<std::byte> bytes_of(Tensor tensor, std::size_t offset, std::size_t size) {
  std::vector<std::byte> bytes(size);
  ggml_backend_tensor_get(tensor, bytes.data(), offset, size);
  return bytes;
}

TEST(Buffer, GivesBackWhatWasWrittenAndFollowsChanges) {
  const Design design{.merged = true, .scaled = true, .biased = true};
  const Model stock(design, false);
  const Model ours(design, true);
  for (const char* name :
       {"ffn_gate_up_exps.weight", "ffn_down_exps.weight", "ffn_down_exps.bias", "ffn_down_exps.scale"}) {
    SCOPED_TRACE(name);
    const Outcome before = ours.run(5);
    const std::size_t size = ggml_nbytes(ours.tensor(name));
    for (const Model* model : {&stock, &ours}) ggml_backend_tensor_memset(model->tensor(name), 0, 4, size / 8 * 4);
    for (int packed = 0; packed < 2; ++packed) {
      EXPECT_EQ(bytes_of(ours.tensor(name), 3, size - 5), bytes_of(stock.tensor(name), 3, size - 5));
      const Outcome after = ours.run(5);
      EXPECT_LE(difference(after, stock.run(5)), kFloatLimit);
      EXPECT_GT(difference(after, before), 0.01);
    }
  }
}

TEST(Workers, ServeSeveralThreadsAndEndWithTheLastModel) {
  const std::ptrdiff_t cores = std::ssize(Backend().info().workers);
  {
    const Model ours({.biased = true}, true);
    const Model other({.merged = true}, true);
    (void)other.run(1);
    EXPECT_EQ(std::ssize(worker_folders()), cores);
    const auto repeat = [&] {
      const Outcome first = ours.run(9);
      for (int i = 0; i < 20; ++i) EXPECT_TRUE(same_bits(ours.run(9).values, first.values));
      return first.values;
    };
    auto beside = std::async(std::launch::async, repeat);
    EXPECT_TRUE(same_bits(repeat(), beside.get()));
  }
  EXPECT_EQ(std::ssize(worker_folders()), 0);
}

TEST(Preload, OpeningAFileLeavesTheLoaderAlone) {
  ASSERT_EQ(dlopen("no such library", RTLD_NOW), nullptr);
  EXPECT_EQ(std::fopen("no such file", "r"), nullptr);
  EXPECT_NE(dlerror(), nullptr);  // NOLINT(concurrency-mt-unsafe)
}

// With one thread, since OpenMP's own do not survive a fork.
TEST(Workers, AForkedChildHasItsOwn) {
  const Model inherited({.threads = 1}, true, Loading::no_repack);
  const Outcome expected = inherited.run(9);
  const pid_t child = fork();
  if (child == 0) {
    const bool are_same = same_bits(inherited.run(9).values, expected.values) &&
                          same_bits(Model({.threads = 1}, true).run(9).values, expected.values);
    _exit(are_same ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace hostmoe::test
