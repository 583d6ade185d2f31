// The suites in this folder run against whichever libcuda.so.1 is loaded: the simulated driver or a real one.
#pragma once

#include <dlfcn.h>

#include <atomic>
#include <cmath>
#include <optional>
#include <thread>

#include "fixtures/gpu.hpp"
#include "tests/cpu_backend/cuda/simulator/controls.hpp"
#include "tests/support/common.hpp"
#include "tests/support/eventually.hpp"

namespace hostmoe::test {

using fixtures::Gpu;

inline constexpr Shape kShape{96, 64, 6, 3};

// Null on a real driver.
inline const simulator::Controls* simulated() {
  return static_cast<const simulator::Controls*>(dlsym(dlopen("libcuda.so.1", RTLD_NOW), "hostmoeSimulatorControls"));
}

// A call's arrays in device memory, with pinned mirrors.
class DeviceCall {
 public:
  DeviceCall(Gpu& gpu, int tokens, Random& random) : work(kShape, tokens, random), gpu_(gpu) {
    for (std::size_t i = 0; i < arrays_.size(); ++i) {
      const std::size_t bytes = host(i).size();
      arrays_[i] = {gpu.allocate(bytes), gpu.allocate_pinned<std::byte>(bytes)};
    }
    batch = {tokens,
             kShape.top_k,
             {arrays_[0].device, DType::f32},
             {arrays_[1].device, DType::i32},
             {arrays_[2].device, DType::f32},
             {arrays_[3].device, DType::f32}};
  }

  // Sends the inputs, and an output that is neither right nor NaN.
  void upload(Stream stream) {
    std::ranges::fill(work.output, 12345.0F);
    for (std::size_t i = 0; i < arrays_.size(); ++i) {
      std::ranges::copy(host(i), arrays_[i].pinned.begin());
      gpu_.copy(stream, arrays_[i].device, arrays_[i].pinned.data(), arrays_[i].pinned.size());
    }
  }

  // Waits for the stream.
  std::vector<float> download(Stream stream) {
    const Array& output = arrays_[3];
    gpu_.copy(stream, output.pinned.data(), output.device, output.pinned.size());
    gpu_.synchronize(stream);
    std::vector<float> values(work.output.size());
    std::memcpy(values.data(), output.pinned.data(), output.pinned.size());
    return values;
  }

  Workload work;
  Batch batch;

 private:
  struct Array {
    void* device;
    std::span<std::byte> pinned;
  };

  std::span<const std::byte> host(std::size_t index) {
    if (index == 1) return std::as_bytes(std::span(work.expert_ids));
    return std::as_bytes(std::span(index == 0 ? work.hidden_states : index == 2 ? work.router_weights : work.output));
  }

  Gpu& gpu_;
  std::array<Array, 4> arrays_{};
};

// Keeps a stream from going on until it is opened, or goes out of scope.
class Gate {
 public:
  explicit Gate(Gpu& gpu) : gpu_(gpu), word_(gpu.allocate_pinned<std::uint32_t>(1)[0]) { word_ = 0; }
  Gate(const Gate&) = delete;
  Gate& operator=(const Gate&) = delete;
  ~Gate() { open(); }

  void hold(Stream stream) const { gpu_.hold(stream, &word_); }
  void open() const { std::atomic_ref(word_).store(1); }

 private:
  Gpu& gpu_;
  std::uint32_t& word_;
};

inline bool all_nan(const std::vector<float>& values) {
  return std::ranges::all_of(values, [](float value) { return std::isnan(value); });
}

class StreamFixture : public testing::TestWithParam<Handoff> {
 protected:
  static constexpr int kStagingTokens = 40;

  Gpu gpu;
  Stream stream = gpu.new_stream();
  Random random{8};
  Experts experts = random_experts(kShape, Format::q8_0, random);
  std::optional<Backend> backend{BackendOptions{.handoff = GetParam(), .staging_tokens = kStagingTokens}};
  std::optional<Layer> layer = backend->load(experts, {.kernels = Kernels::builtin});  // the same bits in any chunks
  DeviceCall call{gpu, 8, random};

  // With the layer's own weights and a blocking call.
  std::vector<float> blocking(Workload work) const {
    layer->forward(work.batch());
    return work.output;
  }

  void restart(BackendOptions options) {
    options.handoff = GetParam();
    backend.emplace(options);
    layer = backend->load(experts, {.kernels = Kernels::builtin});
  }

  void enqueue(const DeviceCall& which, Stream on) const {
    layer->enqueue(which.batch, on);
    layer->join(on);
  }

  void expect_eager_call_works(DeviceCall& which) {
    which.upload(stream);
    enqueue(which, stream);
    EXPECT_TRUE(same_bits(which.download(stream), blocking(which.work))) << which.work.tokens << " tokens";
  }
};

inline auto each_handoff() { return testing::Values(Handoff::host_functions, Handoff::memory_operations); }

inline std::string name_handoff(const testing::TestParamInfo<Handoff>& info) {
  return info.param == Handoff::host_functions ? "host_functions" : "memory_operations";
}

}  // namespace hostmoe::test
