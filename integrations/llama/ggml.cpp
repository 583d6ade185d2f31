#include "integrations/llama/ggml.hpp"

#include <algorithm>
#include <atomic>

namespace hostmoe::llama {
namespace {

struct KnownOp {
  std::string_view name;
  Op op;
  int most_sources;
};

constexpr KnownOp kKnownOps[] = {
    {"NONE", Op::none, 0},
    {"RESHAPE", Op::reshaping, 1},
    {"PERMUTE", Op::reshaping, 1},
    {"TRANSPOSE", Op::reshaping, 1},
    {"VIEW", Op::view, 1},
    {"ADD", Op::add, 2},
    {"ADD_ID", Op::add_id, 3},
    {"CLAMP", Op::clamp, 1},
    {"CONT", Op::cont, 1},
    {"DIV", Op::div, 2},
    {"GET_ROWS", Op::get_rows, 2},
    {"GLU", Op::glu, 2},
    {"LOG", Op::log, 1},
    {"MUL", Op::mul, 2},
    {"MUL_MAT_ID", Op::mul_mat_id, 3},
    {"POOL_1D", Op::pool_1d, 1},
    {"REPEAT", Op::repeat, 1},
    {"SCALE", Op::scale, 1},
    {"SQR", Op::sqr, 1},
    {"UNARY", Op::unary, 1},
};
constexpr KnownOp kOtherOp{"", Op::other, 0};

// ggml does not say how many operations it has, so a number is looked up when a node first has it.
const KnownOp& describe(int number) {
  static std::array<std::atomic<const KnownOp*>, 512> by_number{};
  if (static_cast<std::size_t>(number) >= by_number.size()) return kOtherOp;
  const KnownOp* known = by_number[number].load(std::memory_order_relaxed);
  if (known != nullptr) return *known;
  known = std::ranges::find(kKnownOps, std::string_view(ggml.op_name(number)), &KnownOp::name);
  if (known == std::end(kKnownOps)) known = &kOtherOp;
  by_number[number].store(known, std::memory_order_relaxed);
  return *known;
}

}  // namespace

Op Tensor::op() const { return describe(op_number).op; }

bool has_known_sources(const Tensor& node) {
  return std::all_of(node.src.begin() + describe(node.op_number).most_sources, node.src.end(),
                     [](const Tensor* source) { return source == nullptr; });
}

// A tensor that is not found has no readers, which makes no layer whole.
int Graph::readers_of(const Tensor* tensor) const {
  for (std::size_t step = 0; step < table_size; ++step) {
    const std::size_t place = ((reinterpret_cast<std::uintptr_t>(tensor) >> 4) + step) % table_size;
    if (!is_filled(place)) break;
    if (keys[place] == tensor) return reader_counts[place];
  }
  return 0;
}

const Tensor* Graph::find(std::string_view name) const {
  for (std::size_t place = 0; place < table_size; ++place) {
    if (is_filled(place) && keys[place]->name == name) return keys[place];
  }
  return nullptr;
}

}  // namespace hostmoe::llama
