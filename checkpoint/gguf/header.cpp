#include "checkpoint/gguf/header.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <string_view>

#include "base/errors.hpp"
#include "io/file.hpp"

namespace hostmoe::checkpoint {
namespace {

// Limits far above real models, checked before anything is allocated.
constexpr std::uint64_t kMaxEntries = 1 << 20;
constexpr std::uint64_t kMaxKeptNumbers = 4096;
constexpr std::uint64_t kMaxKeptText = 65535;  // the format's own limit for keys
constexpr std::uint32_t kMaxDimensions = 4;
constexpr int kMaxNesting = 8;

constexpr double kDefaultAlignment = 32;

enum class ValueType : std::uint32_t { u8, i8, u16, i16, u32, i32, f32, boolean, string, array, u64, i64, f64 };

// It reads through a buffer, so that a file which shrinks meanwhile gives an Error.
class Reader {
 public:
  explicit Reader(const io::Mapping& file) : file_(file) {}

  [[nodiscard]] std::size_t position() const { return position_; }

  void skip(std::uint64_t count) {
    if (count > file_.bytes.size() - position_) throw bad_file("the file is truncated within its GGUF header");
    position_ += count;
  }

  // The result is good until the next call.
  std::string_view take(std::uint64_t count) {
    constexpr std::size_t kBufferBytes = std::size_t{64} << 10;
    const std::size_t first = position_;
    skip(count);
    if (position_ > buffer_start_ + buffer_.size()) {
      buffer_start_ = first;
      buffer_ = file_.read(
          file_.bytes.subspan(first, std::min(std::max<std::size_t>(count, kBufferBytes), file_.bytes.size() - first)));
    }
    return {reinterpret_cast<const char*>(buffer_.data()) + (first - buffer_start_), count};
  }

  template <class T>
  T read() {
    T value;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }

  void skip_text() { skip(read<std::uint64_t>()); }

  // Only the start of a long one.
  std::string text() {
    const auto length = read<std::uint64_t>();
    std::string kept(take(std::min(length, kMaxKeptText)));
    skip(length - kept.size());
    return kept;
  }

  std::string name() {
    const auto length = read<std::uint64_t>();
    if (length <= kMaxKeptText) return std::string(take(length));
    skip(length);
    throw bad_file("a name in the header is {} bytes long", length);
  }

  double number(ValueType type) {
    switch (type) {
      case ValueType::u8:
      case ValueType::boolean: return read<std::uint8_t>();
      case ValueType::i8: return read<std::int8_t>();
      case ValueType::u16: return read<std::uint16_t>();
      case ValueType::i16: return read<std::int16_t>();
      case ValueType::u32: return read<std::uint32_t>();
      case ValueType::i32: return read<std::int32_t>();
      case ValueType::f32: return read<float>();
      case ValueType::u64: return static_cast<double>(read<std::uint64_t>());
      case ValueType::i64: return static_cast<double>(read<std::int64_t>());
      case ValueType::f64: return read<double>();
      default: throw bad_file("the metadata has a value of unknown type {}", static_cast<unsigned>(type));
    }
  }

 private:
  const io::Mapping& file_;
  std::vector<std::byte> buffer_;
  std::size_t buffer_start_ = 0;
  std::size_t position_ = 0;
};

// Every element takes at least a byte, so a false length runs into the end of the file.
std::vector<double> read_array(Reader& reader, int depth) {
  if (depth > kMaxNesting) throw bad_file("the metadata has arrays nested too deeply");
  const auto type = reader.read<ValueType>();
  const auto length = reader.read<std::uint64_t>();
  std::vector<double> numbers;
  for (std::uint64_t i = 0; i < length; ++i) {
    if (type == ValueType::string) {
      reader.skip_text();
    } else if (type == ValueType::array) {
      read_array(reader, depth + 1);
    } else if (const double value = reader.number(type); length <= kMaxKeptNumbers) {
      numbers.push_back(value);
    }
  }
  return numbers;
}

void read_metadata_entry(Reader& reader, GgufHeader& header) {
  const std::string key = reader.name();
  const auto type = reader.read<ValueType>();
  if (type == ValueType::string) {
    header.strings[key] = reader.text();
  } else {
    header.numbers[key] = type == ValueType::array ? read_array(reader, 1) : std::vector{reader.number(type)};
  }
}

void read_tensor_entry(Reader& reader, GgufHeader& header) {
  const std::string name = reader.name();
  const auto dimensions = reader.read<std::uint32_t>();
  if (dimensions > kMaxDimensions) throw bad_file("tensor '{}' has {} dimensions", io::printable(name), dimensions);
  GgufTensor tensor;
  for (std::uint32_t i = 0; i < dimensions; ++i) tensor.shape.push_back(reader.read<std::uint64_t>());
  tensor.type = reader.read<std::uint32_t>();
  tensor.offset = reader.read<std::uint64_t>();
  if (!header.tensors.emplace(name, tensor).second) throw bad_file("tensor '{}' appears twice", io::printable(name));
}

void check_signature(Reader& reader, const io::Mapping& file) {
  const std::vector<std::byte> start = file.read(file.bytes.first(std::min(file.bytes.size(), io::kSignatureBytes)));
  const std::string_view text(reinterpret_cast<const char*>(start.data()), start.size());
  io::refuse_lfs_pointer(start);
  if (!text.starts_with("GGUF")) throw bad_file("not a GGUF file");
  reader.skip(4);
  const auto version = reader.read<std::uint32_t>();
  if (version != 0 && version % 65536 == 0) throw unsupported("big-endian GGUF files are not supported");
  if (version != 2 && version != 3) throw unsupported("GGUF version {} is not supported (2 and 3 are)", version);
}

std::uint64_t alignment_of(const GgufHeader& header) {
  const double stated = header.number("general.alignment").value_or(kDefaultAlignment);
  const auto alignment = stated >= 1 && stated <= UINT32_MAX ? static_cast<std::uint64_t>(stated) : 0;
  if (!std::has_single_bit(alignment)) throw bad_file("general.alignment is {}, not a power of two", stated);
  return alignment;
}

void place_tensors(GgufHeader& header, std::uint64_t header_end, std::uint64_t file_size) {
  const std::uint64_t alignment = alignment_of(header);
  const std::uint64_t start = (header_end + alignment - 1) & ~(alignment - 1);
  std::vector<std::uint64_t> offsets;
  for (auto& [name, tensor] : header.tensors) {
    if (__builtin_add_overflow(tensor.offset, start, &tensor.offset))
      throw bad_file("tensor '{}' has an impossible offset", io::printable(name));
    offsets.push_back(tensor.offset);
  }
  std::ranges::sort(offsets);
  for (auto& entry : header.tensors) {
    GgufTensor& tensor = entry.second;
    const auto next = std::ranges::upper_bound(offsets, tensor.offset);
    tensor.is_last = next == offsets.end();
    tensor.room = (tensor.is_last ? std::max(file_size, tensor.offset) : *next) - tensor.offset;
    tensor.alignment = alignment;
  }
}

}  // namespace

std::optional<double> GgufHeader::number(const std::string& key) const {
  const auto found = numbers.find(key);
  return found != numbers.end() && found->second.size() == 1 ? std::optional(found->second[0]) : std::nullopt;
}

std::string_view GgufHeader::architecture() const {
  const auto found = strings.find(kArchitectureKey);
  return found != strings.end() ? found->second : std::string_view();
}

GgufHeader parse_gguf(const io::Mapping& file) {
  Reader reader(file);
  check_signature(reader, file);
  const auto tensors = reader.read<std::uint64_t>();
  const auto keys = reader.read<std::uint64_t>();
  if (tensors > kMaxEntries || keys > kMaxEntries)
    throw bad_file("the header claims {} tensors and {} metadata keys; the limit is {}", tensors, keys, kMaxEntries);
  GgufHeader header;
  for (std::uint64_t i = 0; i < keys; ++i) read_metadata_entry(reader, header);
  for (std::uint64_t i = 0; i < tensors; ++i) read_tensor_entry(reader, header);
  place_tensors(header, reader.position(), file.bytes.size());
  return header;
}

std::string ggml_type_name(std::uint32_t type) {
  // Empty names are retired ids.
  constexpr std::array<std::string_view, kGgmlTypes> kNames = {
      "F32",   "F16",    "Q4_0",  "Q4_1", "",     "",        "Q5_0",   "Q5_1",    "Q8_0",  "Q8_1",   "Q2_K",
      "Q3_K",  "Q4_K",   "Q5_K",  "Q6_K", "Q8_K", "IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ1_S", "IQ4_NL", "IQ3_S",
      "IQ2_S", "IQ4_XS", "I8",    "I16",  "I32",  "I64",     "F64",    "IQ1_M",   "BF16",  "",       "",
      "",      "TQ1_0",  "TQ2_0", "",     "",     "",        "MXFP4",  "NVFP4",   "Q1_0",  "Q2_0",   "F8_E4M3"};
  constexpr std::array<std::pair<std::uint32_t, std::string_view>, 16> kIkNames = {{{133, "Q6_0"},
                                                                                    {137, "IQ2_K"},
                                                                                    {138, "IQ3_K"},
                                                                                    {139, "IQ4_K"},
                                                                                    {140, "IQ5_K"},
                                                                                    {141, "IQ6_K"},
                                                                                    {144, "IQ4_KS"},
                                                                                    {145, "IQ2_KS"},
                                                                                    {146, "IQ4_KSS"},
                                                                                    {152, "IQ5_KS"},
                                                                                    {153, "IQ2_KT"},
                                                                                    {154, "IQ3_KT"},
                                                                                    {155, "IQ4_KT"},
                                                                                    {156, "IQ3_KS"},
                                                                                    {157, "IQ2_KL"},
                                                                                    {158, "IQ1_KT"}}};
  for (const auto& [id, name] : kIkNames) {
    if (id == type) return std::string(name);
  }
  return type < kNames.size() && !kNames[type].empty() ? std::string(kNames[type]) : fmt::format("id {}", type);
}

}  // namespace hostmoe::checkpoint
