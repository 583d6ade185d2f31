// A decode loop that keeps each layer's dense part on the GPU and its routed experts on the CPU, both at work at once.
// It runs eagerly and as a CUDA graph, and checks both against the same model on the CPU alone.
#include <cuda_runtime.h>

#include <chrono>
#include <cmath>
#include <cstdio>
#include <hostmoe/hostmoe.hpp>
#include <random>
#include <vector>

namespace {

constexpr int kLayers = 8;
constexpr int kHidden = 512;
constexpr int kIntermediate = 128;
constexpr int kExperts = 16;
constexpr int kTopK = 4;
constexpr int kSteps = 50;

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

// The model's own parts, each for one index, shared by the GPU and the CPU version.

// A stand-in for a router: experts by turns, weights from the hidden state.
__host__ __device__ void route(int slot, int layer, const float* x, int* ids, float* weights) {
  ids[slot] = (3 * layer + 5 * slot) % kExperts;
  weights[slot] = 0.5F / (1 + expf(-x[slot]));
}

__host__ __device__ float dense(int row, const float* matrix, const float* x) {
  float sum = 0;
  for (int column = 0; column < kHidden; ++column) sum += matrix[column * kHidden + row] * x[column];
  return sum;
}

__global__ void route_kernel(int layer, const float* x, int* ids, float* weights) {
  route(static_cast<int>(threadIdx.x), layer, x, ids, weights);
}

__global__ void dense_kernel(const float* matrix, const float* x, float* out) {
  out[threadIdx.x] = dense(static_cast<int>(threadIdx.x), matrix, x);
}

__global__ void combine_kernel(const float* dense_out, const float* routed, float* x) {
  x[threadIdx.x] = tanhf(x[threadIdx.x] + dense_out[threadIdx.x] + routed[threadIdx.x]);
}

std::vector<float> random_values(int count, float size) {
  static std::mt19937 random(1);
  std::normal_distribution<float> normal(0, size);
  std::vector<float> values(count);
  for (float& value : values) value = normal(random);
  return values;
}

template <class T>
T* on_device(int count, const T* values = nullptr) {
  T* memory = nullptr;
  check(cudaMalloc(&memory, count * sizeof(T)));
  if (values != nullptr) check(cudaMemcpy(memory, values, count * sizeof(T), cudaMemcpyHostToDevice));
  return memory;
}

class Model {
 public:
  explicit Model(hostmoe::Backend& backend) {
    for (int layer = 0; layer < kLayers; ++layer) {
      const std::vector<float> weights = random_values(3 * kExperts * kHidden * kIntermediate, 0.05F);
      const auto third = [&](int index) {
        const std::size_t count = weights.size() / 3;
        return hostmoe::Projection{hostmoe::Format::f32,
                                   std::as_bytes(std::span(weights).subspan(index * count, count))};
      };
      experts_.push_back(backend.load({kExperts, kHidden, kIntermediate, third(0), third(1), third(2)}));
    }
  }

  void enqueue_step(cudaStream_t stream) const {
    for (int layer = 0; layer < kLayers; ++layer) {
      route_kernel<<<1, kTopK, 0, stream>>>(layer, x, ids_, weights_);
      experts_[layer].enqueue({1, kTopK, x, ids_, weights_, routed_}, hostmoe::Stream(stream));
      dense_kernel<<<1, kHidden, 0, stream>>>(device_matrix_, x, dense_out_);  // while the CPU computes
      experts_[layer].join(hostmoe::Stream(stream));
      combine_kernel<<<1, kHidden, 0, stream>>>(dense_out_, routed_, x);
    }
    check(cudaGetLastError());
  }

  [[nodiscard]] std::vector<float> step_on_cpu(std::vector<float> state) const {
    for (int layer = 0; layer < kLayers; ++layer) {
      int ids[kTopK];
      float weights[kTopK];
      for (int slot = 0; slot < kTopK; ++slot) route(slot, layer, state.data(), ids, weights);
      std::vector<float> next(kHidden);
      experts_[layer].forward({1, kTopK, state.data(), ids, weights, next.data()});
      for (int i = 0; i < kHidden; ++i)
        next[i] = std::tanh(state[i] + dense(i, matrix_.data(), state.data()) + next[i]);
      state = next;
    }
    return state;
  }

  float* const x = on_device<float>(kHidden);

 private:
  std::vector<hostmoe::Layer> experts_;
  std::vector<float> matrix_ = random_values(kHidden * kHidden, 0.02F);
  float* device_matrix_ = on_device(kHidden * kHidden, matrix_.data());
  int* ids_ = on_device<int>(kTopK);
  float* weights_ = on_device<float>(kTopK);
  float* dense_out_ = on_device<float>(kHidden);
  float* routed_ = on_device<float>(kHidden);
};

template <class Step>
bool decode(const char* name, const Model& model, cudaStream_t stream, Step step) {
  constexpr float kTolerance = 1e-4F;  // the two sides round tanh, exp and the dense sums differently
  std::vector<double> microseconds;
  int wrong = 0;
  for (int i = 0; i < kSteps; ++i) {
    const std::vector<float> input = random_values(kHidden, 1);
    const std::vector<float> expected = model.step_on_cpu(input);
    std::vector<float> output(kHidden);
    const auto start = std::chrono::steady_clock::now();
    check(cudaMemcpyAsync(model.x, input.data(), kHidden * sizeof(float), cudaMemcpyHostToDevice, stream));
    step();
    check(cudaMemcpyAsync(output.data(), model.x, kHidden * sizeof(float), cudaMemcpyDeviceToHost, stream));
    check(cudaStreamSynchronize(stream));
    microseconds.push_back(std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count());
    for (int j = 0; j < kHidden; ++j) wrong += std::abs(output[j] - expected[j]) <= kTolerance ? 0 : 1;
  }
  std::sort(microseconds.begin(), microseconds.end());
  std::printf("%s: %.0f us a step, %d values differ from the CPU's\n", name, microseconds[kSteps / 2], wrong);
  return wrong == 0;
}

}  // namespace

int main() try {
  hostmoe::Backend backend;
  const Model model(backend);
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  const bool eager_is_right = decode("eager", model, stream, [&] { model.enqueue_step(stream); });

  cudaGraph_t graph = nullptr;
  cudaGraphExec_t instance = nullptr;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  model.enqueue_step(stream);
  check(cudaStreamEndCapture(stream, &graph));
  check(cudaGraphInstantiate(&instance, graph, 0));
  const bool graph_is_right = decode("graph", model, stream, [&] { check(cudaGraphLaunch(instance, stream)); });
  check(cudaGraphExecDestroy(instance));
  check(cudaGraphDestroy(graph));

  backend.check_streams();
  return eager_is_right && graph_is_right ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
