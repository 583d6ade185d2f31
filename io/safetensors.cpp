#include "io/safetensors.hpp"

#include <fmt/format.h>

#include <cstring>
#include <nlohmann/json.hpp>
#include <stdexcept>

namespace hostmoe::io {
namespace {

using nlohmann::json;

constexpr std::uint64_t kMaxHeaderBytes = 100'000'000;  // the limit of the format's own reader

// Zero for a type that nothing here reads, whose size then goes unchecked.
std::uint64_t dtype_bytes(std::string_view dtype) {
  if (dtype == "F16" || dtype == "BF16") return 2;
  if (dtype == "F32" || dtype == "I32") return 4;
  return dtype == "I64" ? 8 : 0;
}

std::vector<std::int64_t> read_sizes(const json& entry, const char* key) {
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array()) throw std::invalid_argument(fmt::format("it has no list '{}'", key));
  std::vector<std::int64_t> sizes;
  for (const json& size : *list) {
    if (!size.is_number_unsigned() || size.get<std::uint64_t>() > INT64_MAX) {
      throw std::invalid_argument(fmt::format("'{}' must hold whole numbers, 0 or more", key));
    }
    sizes.push_back(size.get<std::int64_t>());
  }
  return sizes;
}

Tensor read_entry(const json& entry, std::span<const std::byte> data) {
  const auto dtype = entry.find("dtype");
  if (dtype == entry.end() || !dtype->is_string()) throw std::invalid_argument("it has no 'dtype'");
  Tensor tensor{dtype->get<std::string>(), read_sizes(entry, "shape"), {}};
  const std::vector<std::int64_t> offsets = read_sizes(entry, "data_offsets");
  if (offsets.size() != 2 || offsets[0] > offsets[1]) throw std::invalid_argument("'data_offsets' is not a range");
  if (static_cast<std::uint64_t>(offsets[1]) > data.size()) {
    throw std::invalid_argument("its data ends beyond the file, which is truncated");
  }
  tensor.data = data.subspan(offsets[0], offsets[1] - offsets[0]);

  std::uint64_t bytes = dtype_bytes(tensor.dtype);
  if (bytes == 0) return tensor;
  for (const std::int64_t size : tensor.shape) {
    if (__builtin_mul_overflow(bytes, size, &bytes)) throw std::invalid_argument("its shape is impossibly large");
  }
  if (bytes != tensor.data.size()) {
    throw std::invalid_argument(fmt::format("its shape needs {} bytes, but it has {}", bytes, tensor.data.size()));
  }
  return tensor;
}

}  // namespace

SafetensorsFile::SafetensorsFile(const std::filesystem::path& path) : file_(path), mapping_(file_.map()) {
  const std::span<const std::byte> bytes = mapping_.bytes;
  const auto* text = reinterpret_cast<const char*>(bytes.data());
  std::uint64_t length = 0;
  if (bytes.size() > sizeof length) std::memcpy(&length, text, sizeof length);
  if (length == 0 || length > kMaxHeaderBytes) fail("not a safetensors file");
  if (length > bytes.size() - sizeof length) fail("the file is truncated within its safetensors header");

  const json header = json::parse(text + sizeof length, text + sizeof length + length, nullptr, false);
  if (!header.is_object()) fail("not a safetensors file: its header is not a JSON object");
  for (const auto& [name, entry] : header.items()) {
    if (name == "__metadata__") continue;
    try {
      tensors_[name] = read_entry(entry, bytes.subspan(sizeof length + length));
    } catch (const std::invalid_argument& error) {
      fail(fmt::format("tensor '{}': {}", printable(name), error.what()));
    }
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
