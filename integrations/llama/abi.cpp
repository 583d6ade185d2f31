#include "integrations/llama/abi.hpp"

#include <fmt/format.h>

#include <array>
#include <string_view>

#include "integrations/llama/ggml.hpp"

namespace hostmoe::llama {
namespace {

// Empty if the tree, or the build, was not a git checkout.
std::string_view known_commit(std::string_view commit) {
  return commit == "unknown" ? "" : commit.substr(0, commit.find("-dirty"));
}

// Each struct has a table of functions, and then a pointer that ggml will read back. It finds that pointer only if the
// table has the same length on both sides.
template <class Struct, class Field>
bool table_fits(Field Struct::*field, Field (*read_back)(Struct*)) {
  std::array<Struct, 4> room{};  // for a longer one
  room[0].*field = reinterpret_cast<Field>(room.data());
  return read_back(room.data()) == room[0].*field;
}

bool structs_fit() {
  constexpr std::size_t kObjectHeader = 32;
  return ggml_tensor_overhead() == sizeof(ggml_tensor) + kObjectHeader &&
         table_fits(&ggml_backend_buffer_type::device, ggml_backend_buft_get_device) &&
         table_fits(&ggml_backend_buffer::buft, ggml_backend_buffer_get_type) &&
         table_fits(&ggml_backend::device, ggml_backend_get_device) &&
         table_fits(&ggml_backend_device::reg, ggml_backend_dev_backend_reg);
}

// In ascending order, so that a shorter list of names shows before an index goes past its end.
bool operations_fit() {
  using Named = std::pair<ggml_op, std::string_view>;
  for (const auto& [op, name] :
       {Named{GGML_OP_ADD_ID, "ADD_ID"}, Named{GGML_OP_MUL, "MUL"}, Named{GGML_OP_MUL_MAT_ID, "MUL_MAT_ID"},
        Named{GGML_OP_GET_ROWS, "GET_ROWS"}, Named{GGML_OP_CLAMP, "CLAMP"}, Named{GGML_OP_UNARY, "UNARY"},
        Named{GGML_OP_GLU, "GLU"}}) {
    if (name != ggml_op_name(op)) return false;
  }
  return ggml_unary_op_name(GGML_UNARY_OP_SILU) == std::string_view("SILU");
}

}  // namespace

std::string abi_difference() {
  if (ggml_version() != std::string_view(HOSTMOE_GGML_VERSION)) {
    return fmt::format("it was built for ggml " HOSTMOE_GGML_VERSION ", and this is {}", ggml_version());
  }
  const std::string_view ours = known_commit(HOSTMOE_GGML_COMMIT);
  const std::string_view theirs = known_commit(ggml_commit());
  if (!ours.starts_with(theirs) && !theirs.starts_with(ours)) {
    return fmt::format("it was built for commit {}, and this is {}", ours, theirs);
  }
  if (!structs_fit()) return "this ggml lays out its structs differently";
  if (!operations_fit()) return "this ggml numbers its operations differently";
  return {};
}

}  // namespace hostmoe::llama
