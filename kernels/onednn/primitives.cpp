#include "kernels/onednn/primitives.hpp"

#include <sched.h>

#include <algorithm>
#include <array>
#include <string_view>
#include <utility>

#include "base/errors.hpp"
#include "kernels/onednn/choice.hpp"

#if DNNL_CPU_THREADING_RUNTIME == DNNL_RUNTIME_OMP
// Declared here because these must be the OpenMP runtime that oneDNN uses, which need not be the compiler's.
extern "C" int omp_get_max_threads();
extern "C" void omp_set_num_threads(int);
#elif DNNL_CPU_THREADING_RUNTIME != DNNL_RUNTIME_SEQ
#error "hostmoe needs a oneDNN built for OpenMP or for no threads"
#endif

namespace hostmoe::kernels {
namespace {

// Empty if oneDNN has no implementation.
dnnl::matmul::primitive_desc describe(const dnnl::engine& engine, const MatmulShape& shape) {
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);  // lets threads share a primitive
  attributes.set_fpmath_mode(dnnl::fpmath_mode::strict);        // whatever the environment's default
#if DNNL_VERSION_MAJOR >= 3
  return {engine, shape.inputs, shape.weights, shape.sums, attributes, true};
#else
  return {dnnl::matmul::desc(shape.inputs, shape.weights, shape.sums), attributes, engine, true};
#endif
}

bool is_optimized(const dnnl::matmul::primitive_desc& description) {
  return description && std::string_view(description.impl_info_str()).find("ref") == std::string_view::npos;
}

}  // namespace

#if DNNL_CPU_THREADING_RUNTIME == DNNL_RUNTIME_OMP
namespace {

// The first time that a thread calls LLVM's or Intel's OpenMP, it gets the runtime's affinity in place of its own. That
// would undo the pinning of a worker, or of the program's thread.
int thread_limit_keeping_affinity() {
  thread_local bool has_called = false;
  if (std::exchange(has_called, true)) return omp_get_max_threads();
  std::array<cpu_set_t, 8> before{};  // Together they have room for the 8,192 CPUs that Linux supports.
  std::array<cpu_set_t, 8> after{};
  const bool is_known = sched_getaffinity(0, sizeof before, before.data()) == 0;
  const int limit = omp_get_max_threads();
  sched_getaffinity(0, sizeof after, after.data());
  if (is_known && !CPU_EQUAL_S(sizeof before, before.data(), after.data()))
    sched_setaffinity(0, sizeof before, before.data());
  return limit;
}

}  // namespace

SingleThreaded::SingleThreaded() : previous_(thread_limit_keeping_affinity()) { omp_set_num_threads(1); }
SingleThreaded::~SingleThreaded() { omp_set_num_threads(previous_); }
#else
SingleThreaded::SingleThreaded() = default;
SingleThreaded::~SingleThreaded() = default;
#endif

bool is_optimized(const MatmulShape& shape) {
  const SingleThreaded limit;
  return is_optimized(describe(dnnl::engine(dnnl::engine::kind::cpu, 0), shape));
}

Primitives::Primitives(std::span<const MatmulShape> shapes, int threads) try : threads_(threads) {
  const SingleThreaded limit;
  const dnnl::engine engine(dnnl::engine::kind::cpu, 0);
  std::vector<dnnl::matmul::primitive_desc> descriptions;
  for (const MatmulShape& shape : shapes) {
    descriptions.push_back(describe(engine, shape));
    if (!is_optimized(descriptions.back()))
      throw unsupported("oneDNN {} has no optimized matmul for this CPU: use the built-in kernels", onednn_version());
    primitives_.emplace_back(descriptions.back());
    scratchpad_bytes_ = std::max(scratchpad_bytes_, descriptions.back().scratchpad_desc().get_size());
  }
  const dnnl::memory::dims scratchpad_shape = {static_cast<dnnl::memory::dim>(scratchpad_bytes_)};
  for (Thread& thread : threads_) {
    thread.stream = dnnl::stream(engine);
    thread.scratchpad = {{scratchpad_shape, dnnl::memory::data_type::u8, dnnl::memory::format_tag::a}, engine};
    for (const auto& description : descriptions) {
      thread.arguments.push_back({
          {DNNL_ARG_SRC, {description.src_desc(), engine, nullptr}},
          {DNNL_ARG_WEIGHTS, {description.weights_desc(), engine, nullptr}},
          {DNNL_ARG_DST, {description.dst_desc(), engine, nullptr}},
          {DNNL_ARG_SCRATCHPAD, {description.scratchpad_desc(), engine, thread.scratchpad.get_data_handle()}},
      });
    }
  }
} catch (const dnnl::error& error) {
  throw other_error("oneDNN {}: {}", onednn_version(), error.what());
}

void Primitives::run(std::size_t shape, const void* inputs, const void* weights, void* sums, int thread) {
  Thread& own = threads_[thread];
  const auto& arguments = own.arguments[shape];
  arguments.at(DNNL_ARG_SRC).set_data_handle(const_cast<void*>(inputs));
  arguments.at(DNNL_ARG_WEIGHTS).set_data_handle(const_cast<void*>(weights));
  arguments.at(DNNL_ARG_DST).set_data_handle(sums);
  primitives_[shape].execute(own.stream, arguments);
  own.stream.wait();
}

}  // namespace hostmoe::kernels
