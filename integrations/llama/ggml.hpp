// All that the plug-in knows of ggml. It is built without ggml's headers, so that one binary serves many versions:
// functions are found by name, operations are told by name, and abi.cpp tests each field below before any is used.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "integrations/llama/hooks.hpp"

namespace hostmoe::llama {

struct BufferType;
struct Context;
struct GgmlBackend;

// These numbers are not found by name. The GGUF format fixes the first, and abi.cpp tests the others.
inline constexpr int kFloatType = 0;
inline constexpr int kOutputFlag = 2;
inline constexpr int kComputeFlag = 16;
inline constexpr int kSuccess = 0;
inline constexpr int kFailure = -1;

// The operations that the plug-in tells apart. These are not ggml's numbers, which change between versions.
enum class Op : std::uint8_t {
  other,
  none,
  reshaping,  // It computes nothing, as a view does.
  view,
  add,
  add_id,
  clamp,
  cont,
  div,
  get_rows,
  glu,
  log,
  mul,
  mul_mat_id,
  pool_1d,
  repeat,
  scale,
  sqr,
  unary,
};

// The start of ggml_backend_buffer, which is the start of its table of functions.
struct Buffer {
  void (*free)(Buffer*);
  void* get_base;
  void* init_tensor;
  void (*fill)(Buffer*, Tensor*, std::uint8_t value, std::size_t offset, std::size_t size);
  void (*write)(Buffer*, Tensor*, const void* data, std::size_t offset, std::size_t size);
  void (*read)(Buffer*, const Tensor*, void* data, std::size_t offset, std::size_t size);
};

// The start of ggml_tensor. Only ggml makes them.
struct Tensor {
  int type;
  Buffer* buffer;
  std::array<std::int64_t, 4> ne;  // the sizes, the fastest first
  std::array<std::size_t, 4> nb;   // the strides, in bytes
  int op_number;
  std::array<float, 16> parameters;  // Some operations keep integers here, which the plug-in does not read.
  std::int32_t flags;
  std::array<Tensor*, 10> src;
  Tensor* view_src;
  std::size_t view_offs;
  void* data;
  char name[64];

  [[nodiscard]] Op op() const;
};

// The start of ggml_cgraph.
struct Graph {
  int capacity;
  int node_count;
  int leaf_count;
  Tensor** nodes;
  std::array<Tensor**, 3> unused;

  // A hash table of how many nodes read each tensor. It covers the whole graph, even if this is only a part of one.
  const std::int32_t* reader_counts;
  std::size_t table_size;
  const std::uint32_t* filled_bits;
  Tensor* const* keys;

  [[nodiscard]] int readers_of(const Tensor* tensor) const;

  // It goes through the whole table, and returns null if no tensor has that name.
  [[nodiscard]] const Tensor* find(std::string_view name) const;

 private:
  [[nodiscard]] bool is_filled(std::size_t place) const { return (filled_bits[place / 32] >> place % 32 & 1) != 0; }
};

// The start of ggml_cplan.
struct Plan {
  std::size_t work_size;
  void* work_data;
  int threads;
};

// ggml_graph_plan returns the whole struct, whose size we do not know.
struct RoomyPlan : Plan {
  std::array<std::byte, 1024> rest;
};

struct ContextOptions {
  std::size_t bytes;
  void* memory;
  bool has_no_data;
};

// Every thread of ggml's team calls it.
using CustomFunction = void (*)(Tensor* node, int thread, int threads, void* argument);
inline constexpr int kOnAllThreads = -1;

// ggml's functions, under their own names less the prefix.
#define HOSTMOE_GGML_FUNCTIONS(X)                                                                             \
  X(are_same_shape, bool, const Tensor*, const Tensor*)                                                       \
  X(backend_buffer_free, void, Buffer*)                                                                       \
  X(backend_buffer_get_size, std::size_t, Buffer*)                                                            \
  X(backend_buffer_get_usage, int, Buffer*)                                                                   \
  X(backend_buffer_is_host, bool, Buffer*)                                                                    \
  X(backend_buffer_name, const char*, Buffer*)                                                                \
  X(backend_cpu_buffer_from_ptr, Buffer*, void*, std::size_t)                                                 \
  X(backend_dev_name, const char*, Device*)                                                                   \
  X(backend_tensor_get, void, const Tensor*, void*, std::size_t, std::size_t)                                 \
  X(backend_tensor_memset, void, Tensor*, std::uint8_t, std::size_t, std::size_t)                             \
  X(backend_tensor_set, void, Tensor*, const void*, std::size_t, std::size_t)                                 \
  X(build_forward_expand, void, Graph*, Tensor*)                                                              \
  X(clamp, Tensor*, Context*, Tensor*, float, float)                                                          \
  X(custom_4d, Tensor*, Context*, int, std::int64_t, std::int64_t, std::int64_t, std::int64_t, Tensor**, int, \
    CustomFunction, int, void*)                                                                               \
  X(free, void, Context*)                                                                                     \
  X(get_data, void*, const Tensor*)                                                                           \
  X(get_name, const char*, const Tensor*)                                                                     \
  X(graph_n_nodes, int, Graph*)                                                                               \
  X(graph_nodes, Tensor**, Graph*)                                                                            \
  X(graph_plan, RoomyPlan, const Graph*, int, void*)                                                          \
  X(init, Context*, ContextOptions)                                                                           \
  X(is_contiguous, bool, const Tensor*)                                                                       \
  X(mul, Tensor*, Context*, Tensor*, Tensor*)                                                                 \
  X(mul_mat_id, Tensor*, Context*, Tensor*, Tensor*, Tensor*)                                                 \
  X(nbytes, std::size_t, const Tensor*)                                                                       \
  X(new_graph_custom, Graph*, Context*, std::size_t, bool)                                                    \
  X(new_tensor_3d, Tensor*, Context*, int, std::int64_t, std::int64_t, std::int64_t)                          \
  X(op_desc, const char*, const Tensor*)                                                                      \
  X(op_name, const char*, int)                                                                                \
  X(row_size, std::size_t, int, std::int64_t)                                                                 \
  X(scale_bias, Tensor*, Context*, Tensor*, float, float)                                                     \
  X(set_output, void, Tensor*)                                                                                \
  X(swiglu_oai, Tensor*, Context*, Tensor*, Tensor*, float, float)                                            \
  X(tensor_overhead, std::size_t)                                                                             \
  X(type_name, const char*, int)                                                                              \
  X(version, const char*)                                                                                     \
  X(view_1d, Tensor*, Context*, Tensor*, std::int64_t, std::size_t)

struct Ggml {
#define HOSTMOE_DECLARE(name, Result, ...) Result (*name)(__VA_ARGS__);
  HOSTMOE_GGML_FUNCTIONS(HOSTMOE_DECLARE)
#undef HOSTMOE_DECLARE

  int due_flag;  // A node without it is skipped. It is 0 in versions that compute every node.
};

// abi.cpp fills it in, before anything else of the plug-in runs.
inline Ggml ggml;

using ContextPointer = std::unique_ptr<Context, void (*)(Context*)>;

// The element, or the row, at these indexes.
template <class T>
T* element(const Tensor& tensor, std::int64_t i0, std::int64_t i1, std::int64_t i2 = 0) {
  return reinterpret_cast<T*>(static_cast<std::byte*>(tensor.data) + i0 * tensor.nb[0] + i1 * tensor.nb[1] +
                              i2 * tensor.nb[2]);
}

inline std::int64_t rows_in(const Tensor& tensor) { return tensor.ne[1] * tensor.ne[2] * tensor.ne[3]; }
inline std::int64_t values_in(const Tensor& tensor) { return tensor.ne[0] * rows_in(tensor); }

// The tensor itself, unless it is a view.
inline const Tensor& owner_of(const Tensor* tensor) {
  return tensor->view_src != nullptr ? *tensor->view_src : *tensor;
}

// Views and the like.
inline bool computes_nothing(const Tensor& node) {
  const Op op = node.op();
  return op == Op::none || op == Op::reshaping || op == Op::view || values_in(node) == 0;
}

inline bool is_due(const Tensor& node) {
  return (node.flags & ggml.due_flag) == ggml.due_flag && !computes_nothing(node);
}

// A later ggml may give an operation a further source, and with it another meaning.
bool has_known_sources(const Tensor& node);

inline bool has_float_rows(const Tensor& tensor) { return tensor.type == kFloatType && tensor.nb[0] == sizeof(float); }

// A LoRA's tensors have these names too, but with a further ending. So do the scheduler's copies.
inline bool is_models_experts(const Tensor& tensor) { return std::string_view(tensor.name).ends_with("exps.weight"); }

}  // namespace hostmoe::llama
