#include "checkpoint/gguf_tensors.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <climits>
#include <cstring>

#include "hostmoe/error.hpp"

namespace hostmoe::checkpoint {
namespace {

using Shape = std::vector<std::uint64_t>;

Format format_of(const GgufTensor& tensor) {
  const std::string type = ggml_type_name(tensor.type);
  if (const std::optional<Format> format = find_format(type)) return *format;
  std::vector<std::string_view> supported;
  for (const Format format : all_formats()) supported.push_back(format_name(format));
  throw Error(fmt::format("type {} is not supported (supported: {})", type, fmt::join(supported, ", ")));
}

// Writers differ in which dimensions of 1 they keep.
Shape without_ones(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

}  // namespace

std::optional<ExpertTensorName> parse_expert_name(const std::string& name) {
  constexpr std::string_view kPrefix = "blk.";
  const auto mentions = [&](std::string_view word) { return name.find(word) != std::string::npos; };
  if (!name.starts_with(kPrefix) || !(mentions("_exps") || mentions("ffn_post_exp_norm"))) return std::nullopt;
  int layer = 0;
  const auto [rest, error] = std::from_chars(name.data() + kPrefix.size(), name.data() + name.size(), layer);
  if (error != std::errc() || *rest != '.') return std::nullopt;
  const std::string_view role = std::string_view(name).substr(rest + 1 - name.data());
  if (!role.starts_with("ffn_") || role == "ffn_norm_exps.weight") return std::nullopt;
  return ExpertTensorName{layer, role};
}

LayerTensors::LayerTensors(const GgufHeader& header, std::vector<MappedPart> parts, int layer)
    : header_(header), layer_(layer), storage_(std::make_shared<Storage>()) {
  storage_->parts = std::move(parts);
}

std::string LayerTensors::name_of(std::string_view role) const { return fmt::format("blk.{}.{}", layer_, role); }

std::span<const std::byte> LayerTensors::bytes_of(const GgufTensor& tensor, std::uint64_t rows,
                                                  std::uint64_t row_size) const {
  const std::span<const std::byte> file = storage_->parts[tensor.part].mapping.bytes;
  std::uint64_t bytes = 0;
  if (__builtin_mul_overflow(row_size, rows, &bytes) || tensor.offset > file.size() ||
      bytes > file.size() - tensor.offset) {
    throw Error(fmt::format("its data ends beyond the file's {} bytes: the file is truncated", file.size()));
  }
  return file.subspan(tensor.offset, bytes);
}

template <class Read>
auto LayerTensors::read(std::string_view role, Read read_tensor) {
  const std::string name = name_of(role);
  const auto found = header_.tensors.find(name);
  if (found == header_.tensors.end()) throw Error(fmt::format("tensor '{}' is missing", name));
  used_.insert(name);
  try {
    return read_tensor(found->second);
  } catch (const Error& error) {
    const std::vector<MappedPart>& parts = storage_->parts;
    const std::string where = parts.size() > 1 ? " in " + parts[found->second.part].name : "";
    throw Error(fmt::format("tensor '{}'{}: {}", name, where, error.what()));
  }
}

Stack LayerTensors::stack(std::string_view role) {
  return read(role, [&](const GgufTensor& tensor) {
    Shape shape = tensor.shape;
    if (shape.size() == 2) shape.push_back(1);  // writers drop trailing dimensions of 1
    if (shape.size() == 4 && shape[3] == 1) shape.pop_back();
    if (shape.size() != 3 || std::ranges::any_of(shape, [](auto size) { return size == 0 || size > INT_MAX; })) {
      throw Error(fmt::format("shape [{}] is not a stack of matrices", fmt::join(tensor.shape, ", ")));
    }
    const Format format = format_of(tensor);
    const auto columns = static_cast<int>(shape[0]);
    return Stack{name_of(role),
                 static_cast<int>(shape[2]),
                 static_cast<int>(shape[1]),
                 columns,
                 {format, bytes_of(tensor, shape[1] * shape[2], row_bytes(format, columns))}};
  });
}

std::vector<float> LayerTensors::floats(std::string_view role, int count, int width) {
  if (!has(role)) return {};
  return read(role, [&](const GgufTensor& tensor) {
    const Shape wanted = without_ones({static_cast<std::uint64_t>(width), static_cast<std::uint64_t>(count)});
    if (without_ones(tensor.shape) != wanted) {
      throw Error(fmt::format("its shape is [{}], but the weights imply [{}]", fmt::join(tensor.shape, ", "),
                              wanted.empty() ? "1" : fmt::format("{}", fmt::join(wanted, ", "))));
    }
    if (const std::string type = ggml_type_name(tensor.type); type != "F32") {
      throw Error(fmt::format("its type is {}, not F32", type));
    }
    const std::span<const std::byte> bytes = bytes_of(tensor, count, sizeof(float) * width);
    std::vector<float> values(bytes.size() / sizeof(float));
    std::memcpy(values.data(), bytes.data(), bytes.size());
    return values;
  });
}

void LayerTensors::refuse_unused() const {
  for (const auto& entry : header_.tensors) {
    const auto name = parse_expert_name(entry.first);
    if (name && name->layer == layer_ && !used_.contains(entry.first)) {
      throw Error(
          fmt::format("tensor '{}' has no place in this layer's experts, and ignoring it could give wrong results",
                      io::printable(entry.first)));
    }
  }
}

}  // namespace hostmoe::checkpoint
