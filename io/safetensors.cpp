#include "io/safetensors.hpp"

#include <algorithm>
#include <cstring>

#include "base/errors.hpp"
#include "io/json.hpp"

namespace hostmoe::io {
namespace {

using nlohmann::json;

constexpr std::uint64_t kMaxHeaderBytes = 100'000'000;  // the limit of the format's own reader
constexpr std::size_t kMaxDimensions = 32;

std::vector<std::int64_t> read_sizes(const json& entry, const char* key) {
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array()) throw bad_file("it has no list '{}'", key);
  std::vector<std::int64_t> sizes;
  for (const json& size : *list) {
    if (!size.is_number_unsigned() || size.get<std::uint64_t>() > INT64_MAX)
      throw bad_file("'{}' must hold whole numbers, 0 or more", key);
    sizes.push_back(size.get<std::int64_t>());
  }
  return sizes;
}

TensorEntry read_entry(const json& entry, std::uint64_t data_start, std::uint64_t file_size) {
  const auto dtype = entry.find("dtype");
  if (dtype == entry.end() || !dtype->is_string()) throw bad_file("it has no 'dtype'");
  const std::vector<std::int64_t> offsets = read_sizes(entry, "data_offsets");
  if (offsets.size() != 2 || offsets[0] > offsets[1]) throw bad_file("'data_offsets' is not a range");
  if (static_cast<std::uint64_t>(offsets[1]) > file_size - data_start)
    throw bad_file("its data ends beyond the file, which is truncated");
  TensorEntry tensor{dtype->get<std::string>(), read_sizes(entry, "shape"), data_start + offsets[0],
                     static_cast<std::uint64_t>(offsets[1] - offsets[0])};
  if (tensor.shape.size() > kMaxDimensions) throw bad_file("it has more than {} dimensions", kMaxDimensions);

  std::uint64_t bits = dtype_bits(tensor.dtype);
  if (bits == 0) return tensor;
  for (const std::int64_t size : tensor.shape) {
    if (__builtin_mul_overflow(bits, size, &bits)) throw bad_file("its shape is impossibly large");
  }
  if (bits % 8 != 0 || bits / 8 != tensor.size)
    throw bad_file("its shape needs {} bytes, but it has {}", bits / 8, tensor.size);
  return tensor;
}

}  // namespace

int dtype_bits(std::string_view dtype) {
  if (dtype == "I8" || dtype == "U8" || dtype == "F8_E4M3" || dtype == "F8_E8M0") return 8;
  if (dtype == "F16" || dtype == "BF16") return 16;
  if (dtype == "F32" || dtype == "I32") return 32;
  return dtype == "I64" ? 64 : dtype == "F4" ? 4 : 0;
}

std::map<std::string, TensorEntry> parse_safetensors(const Mapping& mapping, bool may_be_cut) {
  const std::span<const std::byte> file = mapping.bytes;
  const std::vector<std::byte> start = mapping.read(file.first(std::min(file.size(), kSignatureBytes)));
  refuse_lfs_pointer(start);
  std::uint64_t length = 0;
  if (file.size() <= sizeof length) throw bad_file("not a safetensors file, or a truncated one");
  std::memcpy(&length, start.data(), sizeof length);
  if (length > kMaxHeaderBytes && start[sizeof length] == std::byte{'{'})
    throw bad_file("its safetensors header has {} bytes; the limit is {}", length, kMaxHeaderBytes);
  if (length == 0 || length > kMaxHeaderBytes) throw bad_file("not a safetensors file");
  if (length > file.size() - sizeof length) throw bad_file("the file is truncated within its safetensors header");

  const JsonDocument document = parse_json_object(mapping.read(file.subspan(sizeof length, length)));
  const json& header = document.root;
  std::map<std::string, TensorEntry> tensors;
  for (const auto& [name, entry] : header.items()) {
    if (name == "__metadata__") continue;
    try {
      tensors.emplace(name, read_entry(entry, sizeof length + length, may_be_cut ? INT64_MAX : file.size()));
    } catch (const Error& error) {
      throw bad_file("tensor '{}': {}", printable(name), error.what());
    }
  }
  return tensors;
}

SafetensorsFile::SafetensorsFile(const std::filesystem::path& path) : file_(path), mapping_(file_.map()) {
  for (const auto& [name, entry] : naming_errors(path, [&] { return parse_safetensors(mapping_); })) {
    tensors_[name] = {entry.dtype, entry.shape, mapping_.bytes.subspan(entry.offset, entry.size)};
  }
}

const Tensor& SafetensorsFile::tensor(const std::string& name) const {
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) fail(fmt::format("there is no tensor '{}'", name));
  return found->second;
}

void write_safetensors(const std::filesystem::path& path, const std::string& name, const Tensor& tensor) {
  json table;
  table[name] = {{"dtype", tensor.dtype}, {"shape", tensor.shape}, {"data_offsets", {0, tensor.data.size()}}};
  std::string header = table.dump();
  header.append(-header.size() % 8, ' ');  // aligns the data
  const std::uint64_t length = header.size();
  replace_file(path, {std::as_bytes(std::span(&length, 1)), std::as_bytes(std::span(header)), tensor.data});
}

}  // namespace hostmoe::io
