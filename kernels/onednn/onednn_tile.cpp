#include "kernels/onednn/onednn_tile.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <dnnl.hpp>
#include <functional>
#include <vector>

#include "hostmoe/error.hpp"

#if DNNL_CPU_THREADING_RUNTIME == DNNL_RUNTIME_OMP
// Declared here because these must be the OpenMP runtime that oneDNN uses, which need not be the compiler's.
extern "C" int omp_get_max_threads();
extern "C" void omp_set_num_threads(int);
#elif DNNL_CPU_THREADING_RUNTIME != DNNL_RUNTIME_SEQ
#error "hostmoe needs a oneDNN built for OpenMP or for no threads"
#endif

namespace hostmoe::kernels {
namespace {

// Keeps oneDNN from starting a thread team, both when it builds a primitive and when it runs one. The limit is
// restored, because the thread may be a caller's.
class SingleThreaded {
#if DNNL_CPU_THREADING_RUNTIME == DNNL_RUNTIME_OMP
 public:
  SingleThreaded() : previous_(omp_get_max_threads()) { omp_set_num_threads(1); }
  SingleThreaded(const SingleThreaded&) = delete;
  SingleThreaded& operator=(const SingleThreaded&) = delete;
  ~SingleThreaded() { omp_set_num_threads(previous_); }

 private:
  int previous_;
#endif
};

// Building a primitive takes milliseconds, so a few fixed shapes serve every layer and tiles are padded to them.
// A piece of 256 columns holds whole blocks of every format and, decoded, stays in L2.
constexpr int kPieceColumns = 256;
// A primitive sums this many columns in one chain. With longer ones, float rounding errs more than in ggml.
constexpr int kChainColumns = kSliceColumns;
constexpr std::array kPieceRows = {16, 32, 64, kMaxTileRows};
constexpr std::array kPieceTokens = {1, 4, 8, 16, 24, 32, 48, kMaxTileTokens};

template <std::size_t Size>
std::size_t first_that_holds(const std::array<int, Size>& sizes, int count) {
  return std::lower_bound(sizes.begin(), sizes.end(), count) - sizes.begin();
}

dnnl::memory::desc matrix(int rows, int columns) {
  return {{rows, columns}, dnnl::memory::data_type::f32, dnnl::memory::format_tag::ab};
}

// sums[tokens, rows] += inputs[tokens, kChainColumns] * weights[kChainColumns, rows]
dnnl::matmul::primitive_desc describe(const dnnl::engine& engine, int tokens, int rows) {
  dnnl::post_ops accumulate;
  accumulate.append_sum();
  dnnl::primitive_attr attributes;
  attributes.set_post_ops(accumulate);
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);  // lets threads share a primitive
  attributes.set_fpmath_mode(dnnl::fpmath_mode::strict);        // whatever the environment's default
  const auto inputs = matrix(tokens, kChainColumns);
  const auto weights = matrix(kChainColumns, rows);
  const auto sums = matrix(tokens, rows);
#if DNNL_VERSION_MAJOR >= 3
  return {engine, inputs, weights, sums, attributes};
#else
  return {dnnl::matmul::desc(inputs, weights, sums), attributes, engine};
#endif
}

struct ThreadState {
  alignas(64) std::array<float, std::size_t{kMaxTileTokens} * kChainColumns> inputs{};
  alignas(64) std::array<float, std::size_t{kPieceColumns} * kMaxTileRows> weights{};
  alignas(64) std::array<float, std::size_t{kMaxTileTokens} * kMaxTileRows> sums{};
  dnnl::stream stream;
  dnnl::memory scratchpad;
  std::vector<std::unordered_map<int, dnnl::memory>> arguments;  // for each primitive
};

}  // namespace

struct OneDnnTile::State {
  dnnl::engine engine{dnnl::engine::kind::cpu, 0};
  std::vector<dnnl::matmul> primitives;  // [kPieceTokens][kPieceRows]
  std::vector<ThreadState> threads;
  std::size_t scratchpad_bytes = 1;

  explicit State(int thread_count) : threads(thread_count) {
    std::vector<dnnl::matmul::primitive_desc> shapes;
    for (const int tokens : kPieceTokens) {
      for (const int rows : kPieceRows) {
        shapes.push_back(describe(engine, tokens, rows));
        primitives.emplace_back(shapes.back());
        scratchpad_bytes = std::max(scratchpad_bytes, shapes.back().scratchpad_desc().get_size());
      }
    }
    for (ThreadState& thread : threads) bind(thread, shapes);
    // Some implementations generate their code on first use.
    for (std::size_t i = 0; i < primitives.size(); ++i)
      primitives[i].execute(threads[0].stream, threads[0].arguments[i]);
    threads[0].stream.wait();
  }

  void bind(ThreadState& thread, const std::vector<dnnl::matmul::primitive_desc>& shapes) const {
    thread.stream = dnnl::stream(engine);
    const dnnl::memory::dims scratchpad_shape = {static_cast<dnnl::memory::dim>(scratchpad_bytes)};
    thread.scratchpad = {{scratchpad_shape, dnnl::memory::data_type::u8, dnnl::memory::format_tag::a}, engine};
    for (const auto& shape : shapes) {
      thread.arguments.push_back({
          {DNNL_ARG_SRC, {shape.src_desc(), engine, thread.inputs.data()}},
          {DNNL_ARG_WEIGHTS, {shape.weights_desc(), engine, thread.weights.data()}},
          {DNNL_ARG_DST, {shape.dst_desc(), engine, thread.sums.data()}},
          {DNNL_ARG_SCRATCHPAD, {shape.scratchpad_desc(), engine, thread.scratchpad.get_data_handle()}},
      });
    }
  }
};

OneDnnTile::OneDnnTile(int threads) {
  [[maybe_unused]] const SingleThreaded limit;
  try {
    state_ = std::make_unique<State>(threads);
  } catch (const dnnl::error& error) {
    throw Error(fmt::format("oneDNN {}: {}", onednn_version(), error.what()));
  }
}

OneDnnTile::~OneDnnTile() = default;

// Padding tokens and rows hold stale values, which only reach sums that nobody reads.
void OneDnnTile::multiply(const Tile& tile, ExpandKernel expand, int thread) const {
  [[maybe_unused]] const SingleThreaded limit;
  ThreadState& own = state_->threads[thread];
  const int rows = tile.panels * kPanelRows;
  const std::size_t row_class = first_that_holds(kPieceRows, rows);
  const std::size_t token_class = first_that_holds(kPieceTokens, tile.tokens);
  const std::size_t shape = token_class * kPieceRows.size() + row_class;
  const int stride = kPieceRows[row_class];

  const auto& arguments = own.arguments[shape];

  for (int token = 0; token < tile.tokens; ++token) std::fill_n(tile.sums + token * kTileStride, rows, 0.0F);
  for (int first = 0; first < tile.columns; first += kPieceColumns) {
    const int columns = std::min(kPieceColumns, tile.columns - first);
    const std::byte* blocks = tile.weights + tile.panel_bytes * first / tile.columns;
    for (int panel = 0; panel < tile.panels; ++panel) {
      expand(blocks + panel * tile.panel_bytes, columns, own.weights.data() + panel * kPanelRows, stride);
    }
    std::fill_n(own.sums.data(), kPieceTokens[token_class] * stride, 0.0F);
    for (int column = 0; column < columns; column += kChainColumns) {
      for (int token = 0; token < tile.tokens; ++token) {
        std::copy_n(static_cast<const float*>(tile.inputs[token]) + first + column, kChainColumns,
                    own.inputs.data() + token * kChainColumns);
      }
      arguments.at(DNNL_ARG_WEIGHTS).set_data_handle(own.weights.data() + column * stride);
      state_->primitives[shape].execute(own.stream, arguments);
      own.stream.wait();
    }
    for (int token = 0; token < tile.tokens; ++token) {
      float* sums = tile.sums + token * kTileStride;
      std::transform(sums, sums + rows, own.sums.data() + token * stride, sums, std::plus<>());
    }
  }
}

std::size_t OneDnnTile::buffer_bytes() const {
  return state_->threads.size() * (sizeof(ThreadState) + state_->scratchpad_bytes);
}

std::string onednn_version() {
  const dnnl::version_t* version = dnnl::version();
  return fmt::format("{}.{}.{}", version->major, version->minor, version->patch);
}

// Measured in docs/performance.md: oneDNN wins only with wider vectors than ours, and then only against the portable
// tiles, once enough tokens share the decoding and the cost of each call.
int onednn_break_even([[maybe_unused]] const KernelTable& table) {
#ifdef __x86_64__
  constexpr int kTokensAgainstPortable = 16;
  if (table.lanes < 8 && dnnl::get_effective_cpu_isa() != dnnl::cpu_isa::sse41) return kTokensAgainstPortable;
#endif
  return kMaxTileTokens + 1;
}

}  // namespace hostmoe::kernels
