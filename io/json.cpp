#include "io/json.hpp"

#include <fmt/format.h>

#include <sstream>
#include <string>
#include <string_view>

#include "hostmoe/error.hpp"
#include "io/file.hpp"

namespace hostmoe::io {
namespace {

// Far above real files: the largest indexes have 30 MB and 300,000 entries.
constexpr std::size_t kMaxBytes = std::size_t{256} << 20;
constexpr std::size_t kMaxValues = std::size_t{1} << 22;
constexpr int kMaxNesting = 64;

// Windows PowerShell writes UTF-16. The keys and values that matter here are ASCII.
std::string text_of(std::string_view bytes) {
  const bool little_endian = bytes.starts_with("\xFF\xFE");
  if (!little_endian && !bytes.starts_with("\xFE\xFF")) return std::string(bytes);
  std::string text;
  for (std::size_t at = 2; at + 1 < bytes.size(); at += 2) {
    const char low = bytes[at + (little_endian ? 0 : 1)];
    text += bytes[at + (little_endian ? 1 : 0)] == 0 && (low & 0x80) == 0 ? low : '?';
  }
  return text;
}

// The parser has no limits of its own, and allocates for each value.
std::string checked_standard_json(std::string_view text) {
  std::string out;
  out.reserve(text.size());
  std::size_t values = 0;
  int depth = 0;
  for (std::size_t at = 0, end = 0; at < text.size(); at = end) {
    const std::string_view rest = text.substr(at);
    end = at + 1;
    if (rest[0] == '"') {
      while (end < text.size() && text[end] != '"') end += text[end] == '\\' ? 2 : 1;
      ++end;
    }
    for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
      if (rest.starts_with(word)) end = at + word.size();
    }
    const bool is_word = rest[0] != '"' && end > at + 1;
    out += !is_word ? text.substr(at, end - at) : rest[0] == 'I' ? "null" : R"("NaN")";
    const bool opens = rest[0] == '[' || rest[0] == '{';
    depth += opens ? 1 : rest[0] == ']' || rest[0] == '}' ? -1 : 0;
    if (depth > kMaxNesting)
      throw Error(ErrorKind::bad_file, fmt::format("its JSON is nested deeper than the limit of {}", kMaxNesting));
    if ((opens || rest[0] == ',') && ++values > kMaxValues)
      throw Error(ErrorKind::bad_file, fmt::format("its JSON has more values than the limit of {}", kMaxValues));
  }
  return out;
}

// The nesting has been checked, so the recursion is shallow.
void empty_from_within(nlohmann::json& value) {
  if (!value.is_structured()) return;
  for (nlohmann::json& child : value) empty_from_within(child);
  value.clear();
}

}  // namespace

JsonDocument::~JsonDocument() { empty_from_within(root); }  // NOLINT(bugprone-exception-escape): iterating cannot throw

std::vector<std::byte> read_json_file(const std::filesystem::path& path) {
  const InputFile file(path);
  const std::size_t size = file.map().bytes.size();  // Mapping it refuses what is empty or no regular file.
  if (size > kMaxBytes) file.fail(fmt::format("its JSON has {} bytes; the limit is {}", size, kMaxBytes));
  std::vector<std::byte> text(size);
  file.read(0, text);
  return text;
}

JsonDocument parse_json_object(std::span<const std::byte> bytes) {
  refuse_lfs_pointer(bytes);
  try {
    // Unlike parse, this builds the value in place, so that a half-built one is ours to destroy.
    std::istringstream text(
        checked_standard_json(text_of({reinterpret_cast<const char*>(bytes.data()), bytes.size()})));
    JsonDocument parsed;
    text >> parsed.root;
    if (char rest = 0; text >> rest && rest != 0)
      throw Error(ErrorKind::bad_file, "its JSON is malformed: more follows its end");
    if (!parsed.root.is_object()) throw Error(ErrorKind::bad_file, "it is not a JSON object");
    return parsed;
  } catch (const nlohmann::json::exception& error) {
    const std::string_view message = error.what();
    throw Error(ErrorKind::bad_file, "its JSON is malformed: " + printable(message.substr(message.find(']') + 2)));
  }
}

}  // namespace hostmoe::io
