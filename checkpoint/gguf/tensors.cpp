#include "checkpoint/gguf/tensors.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <functional>
#include <numeric>

#include "base/errors.hpp"
#include "base/limits.hpp"

namespace hostmoe::checkpoint {
namespace {

using GgufShape = std::vector<std::uint64_t>;

Format format_of(const GgufTensor& tensor) {
  if (const std::optional<Format> format = format_of_type(tensor.type)) return *format;
  if (is_ik_type(tensor.type)) {
    throw unsupported("type {} is one of ik_llama.cpp's own: use a file that mainline llama.cpp can run",
                      ggml_type_name(tensor.type));
  }
  std::vector<std::string> supported;
  for (std::uint32_t type = 0; type < kGgmlTypes; ++type) {
    if (format_of_type(type)) supported.push_back(ggml_type_name(type));
  }
  throw unsupported("type {} is not supported (supported: {})", ggml_type_name(tensor.type),
                    fmt::join(supported, ", "));
}

// Ollama 0.11.0 to 0.11.4 gave gpt-oss's MXFP4 an id that ggml had retired.
kernels::Encoding encoding_of(const GgufTensor& tensor, const GgufHeader& header) {
  constexpr std::uint32_t kOllamaMxfp4 = 4;
  if (tensor.type == kOllamaMxfp4 && header.architecture() == "gptoss") return kernels::ordered_mxfp4_encoding();
  return kernels::block_encoding(format_of(tensor));
}

bool fills_room(const GgufTensor& tensor, double size) {
  const auto room = static_cast<double>(tensor.room);
  return size <= room && room - size < static_cast<double>(tensor.alignment);
}

// Whether a tensor of that type and at least that size shows that the file gives it as many bytes a weight as we do.
bool is_type_confirmed(const GgufTensor& tensor, double size, const GgufHeader& header) {
  return std::ranges::any_of(header.tensors, [&](const auto& entry) {
    const GgufTensor& other = entry.second;
    const double times = weights_in(other) / weights_in(tensor);
    return other.type == tensor.type && times >= 1 && fills_room(other, times * size);
  });
}

// Forks of llama.cpp number their own types from where its list ended, and it has since given those ids to others. Only
// a tensor's size shows that. The last one may be followed by anything, so its size counts only if its id is a recent
// one that no other tensor confirms.
void check_room(const GgufTensor& tensor, std::uint64_t size, const GgufHeader& header) {
  constexpr std::uint32_t kFirstContestedType = 40;
  const bool is_contested = tensor.type >= kFirstContestedType;
  if (fills_room(tensor, static_cast<double>(size))) return;
  if (tensor.is_last && (!is_contested || is_type_confirmed(tensor, static_cast<double>(size), header))) return;
  const bool may_be_cut = tensor.is_last && size > tensor.room;
  throw Error(
      is_contested && !may_be_cut ? ErrorKind::unsupported : ErrorKind::bad_file,
      fmt::format("as {} it takes {} bytes, but {} {} bytes after its start: the file is {}, or comes from a fork of "
                  "llama.cpp in which type id {} means another format",
                  ggml_type_name(tensor.type), size, tensor.is_last ? "the file ends" : "the next tensor begins",
                  tensor.room, may_be_cut ? "truncated" : "damaged", tensor.type));
}

// Writers differ in which dimensions of 1 they keep.
GgufShape without_ones(GgufShape shape) {
  std::erase(shape, 1);
  return shape;
}

// Mixtral's first files have a tensor for each expert, as in "ffn_gate.3.weight".
bool is_old_role(std::string_view role) {
  for (const std::string_view prefix : {"ffn_gate.", "ffn_up.", "ffn_down."}) {
    if (role.starts_with(prefix) && role.find_first_of("0123456789") == prefix.size()) return true;
  }
  return false;
}

}  // namespace

std::optional<Format> format_of_type(std::uint32_t type) {
  const std::string name = ggml_type_name(type);
  return name == "F8_E4M3" ? Format::fp8 : find_format(name);
}

double weights_in(const GgufTensor& tensor) {
  return std::accumulate(tensor.shape.begin(), tensor.shape.end(), 1.0, std::multiplies<>());
}

double bytes_in(const GgufTensor& tensor) {
  const kernels::FormatInfo& info = kernels::format_info(format_of_type(tensor.type).value_or(Format::f32));
  return weights_in(tensor) / info.block_columns * info.block_bytes;
}

std::optional<GgufName> parse_gguf_name(const std::string& name) {
  constexpr std::string_view kPrefix = "blk.";
  if (!name.starts_with(kPrefix)) return std::nullopt;
  int layer = 0;
  const auto [rest, error] = std::from_chars(name.data() + kPrefix.size(), name.data() + name.size(), layer);
  if (error != std::errc() || *rest != '.' || layer < 0) return std::nullopt;
  return GgufName{layer, std::string_view(name).substr(rest + 1 - name.data())};
}

std::optional<int> gguf_expert_layer(const std::string& name) {
  const std::optional<GgufName> parsed = parse_gguf_name(name);
  if (!parsed) return std::nullopt;
  const auto [layer, role] = *parsed;
  const bool stacked =
      role.starts_with("ffn_") && role.find("_exps") != std::string_view::npos && role != "ffn_norm_exps.weight";
  // Writers also put a value for each expert beside the router's own tensors.
  const bool beside_router = role.starts_with("ffn_gate_inp.") && !role.ends_with(".weight") &&
                             !role.ends_with(".bias") && !role.ends_with(".scale") && !role.ends_with(".input_scale");
  const bool acts_on_experts =
      beside_router || role.find("per_expert") != std::string_view::npos || role.starts_with("ffn_post_exp_norm");
  return stacked || acts_on_experts || is_old_role(role) ? std::optional(layer) : std::nullopt;
}

std::string GgufTensors::name_of(std::string_view kind, std::string_view suffix) const {
  return fmt::format("blk.{}.ffn_{}_exps.{}", layer_, kind, suffix);
}

std::string GgufTensors::old_name_of(std::string_view kind, std::size_t expert) const {
  return fmt::format("blk.{}.ffn_{}.{}.weight", layer_, kind, expert);
}

bool GgufTensors::has_stack(std::string_view kind) const {
  return has(name_of(kind, "weight")) || has(old_name_of(kind, 0));
}

template <class Read>
void GgufTensors::read(const std::string& name, Read read_tensor) {
  if (!has(name)) throw bad_file("tensor '{}' is missing", name);
  const GgufTensor& tensor = parts_.header.tensors.at(name);
  const ModelFile& part = parts_.files[tensor.part];
  used_.insert(name);
  try {
    read_tensor(tensor, part);
  } catch (const Error& error) {
    const std::string where = parts_.files.size() > 1 ? " in " + part.path.filename().string() : "";
    // A size that the file states is the file's fault, even where it was refused as an argument.
    throw Error(error.kind() == ErrorKind::invalid_argument ? ErrorKind::bad_file : error.kind(),
                fmt::format("tensor '{}'{}: {}", name, where, error.what()));
  }
}

void GgufTensors::add_matrices(const std::string& name, int expert, std::vector<StoredMatrix>& matrices) {
  read(name, [&](const GgufTensor& tensor, const ModelFile& part) {
    GgufShape shape = tensor.shape;
    if (shape.size() == 2) shape.push_back(1);  // writers drop trailing dimensions of 1
    if (shape.size() == 4 && shape[3] == 1) shape.pop_back();
    if (shape.size() != 3 || std::ranges::count(shape, 0) > 0 || (expert >= 0 && shape[2] != 1)) {
      throw bad_file("shape [{}] is not {}", fmt::join(tensor.shape, ", "),
                     expert >= 0 ? "a matrix" : "a stack of matrices");
    }
    if (shape[0] > kMaxLayerWidth || shape[1] > kMaxLayerWidth || shape[2] + matrices.size() > kMaxExperts ||
        shape[2] > kMaxExperts) {
      throw unsupported("shape [{}] is beyond the limits of {} experts and sizes of {}", fmt::join(shape, ", "),
                        kMaxExperts, kMaxLayerWidth);
    }
    const StoredMatrix like{
        {encoding_of(tensor, parts_.header), {static_cast<int>(shape[1])}, static_cast<int>(shape[0])}};
    if (!matrices.empty() && !like.agrees_with(matrices[0]))
      throw bad_file("its type or shape differs from that of expert 0");
    const std::size_t row_size = like.encoding.blocks->row_bytes(like.columns);
    const std::size_t size = row_size * like.rows.count;
    check_room(tensor, size * shape[2], parts_.header);
    const auto bytes = storage_.bytes(part, tensor.offset, size * shape[2]);
    for (std::size_t first = 0; first < bytes.size(); first += size)
      matrices.emplace_back(like).codes = {bytes.subspan(first, size), row_size, 1};
    if (expert >= 0) shape.pop_back();
    storage_.note({name, ggml_type_name(tensor.type), {shape.rbegin(), shape.rend()}, bytes, expert});
  });
}

void GgufTensors::add_floats(const std::string& name, int width, std::vector<StoredMatrix>& matrices,
                             std::vector<float> StoredMatrix::*member) {
  if (!has(name)) return;
  read(name, [&](const GgufTensor& tensor, const ModelFile& part) {
    const GgufShape wanted = without_ones({static_cast<std::uint64_t>(width), matrices.size()});
    if (without_ones(tensor.shape) != wanted) {
      throw bad_file("its shape is [{}], but the weights imply [{}]", fmt::join(tensor.shape, ", "),
                     wanted.empty() ? "1" : fmt::format("{}", fmt::join(wanted, ", ")));
    }
    // Ollama keeps gpt-oss's biases in BF16.
    const std::string type = ggml_type_name(tensor.type);
    const bool is_bf16 = type == "BF16" && member == &StoredMatrix::bias;
    if (type != "F32" && !is_bf16) throw bad_file("its type is {}, not F32", type);
    const ScaleType stored = is_bf16 ? ScaleType::bf16 : ScaleType::f32;
    const std::size_t size = std::size_t{1} * scale_bytes(stored) * width;
    check_room(tensor, size * matrices.size(), parts_.header);
    const auto bytes = storage_.bytes(part, tensor.offset, size * matrices.size());
    for (std::size_t expert = 0; member != nullptr && expert < matrices.size(); ++expert)
      matrices[expert].*member = kernels::read_scales(storage_.read(bytes.subspan(expert * size, size)), stored);
    storage_.note({name, type, {std::ssize(matrices), width}, bytes, TensorUse::kStacked});
  });
}

Stack GgufTensors::stack(std::string_view kind) {
  Stack stack{name_of(kind, "weight"), {}};
  if (has(stack.name) || !has(old_name_of(kind, 0))) {
    add_matrices(stack.name, TensorUse::kStacked, stack.matrices);
  } else {
    stack.name = old_name_of(kind, 0);
    for (int expert = 0; has(old_name_of(kind, expert)); ++expert)
      add_matrices(old_name_of(kind, expert), expert, stack.matrices);
  }
  add_floats(name_of(kind, "bias"), stack.matrices[0].rows.count, stack.matrices, &StoredMatrix::bias);
  add_floats(name_of(kind, "scale"), 1, stack.matrices, &StoredMatrix::product_scales);
  add_floats(name_of(kind, "input_scale"), 1, stack.matrices,
             nullptr);  // for runtimes that round activations to four bits
  return stack;
}

bool GgufTensors::apply_router_scales(Stack& down) {
  std::vector<StoredMatrix> scales(down.matrices.size());
  add_floats(fmt::format("blk.{}.ffn_gate_inp.per_expert_scale", layer_), 1, scales, &StoredMatrix::product_scales);
  for (std::size_t expert = 0; expert < scales.size() && !scales[0].product_scales.empty(); ++expert) {
    StoredMatrix& matrix = down.matrices[expert];
    const float scale = scales[expert].product_scales[0];
    matrix.product_scales.resize(1, 1);
    matrix.product_scales[0] *= scale;
    for (float& bias : matrix.bias) bias *= scale;
  }
  return !scales[0].product_scales.empty();
}

void GgufTensors::refuse_unused() const {
  for (const auto& entry : parts_.header.tensors) {
    if (gguf_expert_layer(entry.first) == layer_ && !used_.contains(entry.first)) refuse_unknown_tensor(entry.first);
  }
}

}  // namespace hostmoe::checkpoint
