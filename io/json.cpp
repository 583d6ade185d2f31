#include "io/json.hpp"

#include <algorithm>
#include <sstream>
#include <string>
#include <string_view>
#include <utility>

#include "base/errors.hpp"
#include "io/file.hpp"

namespace hostmoe::io {
namespace {

// Far above real files: the largest indexes have 30 MB and 300,000 entries.
constexpr std::size_t kMaxBytes = std::size_t{256} << 20;
constexpr std::size_t kMaxValues = std::size_t{1} << 22;
constexpr int kMaxNesting = 64;

// Windows PowerShell writes UTF-16. nlohmann/json can decode that too, but not from the stream that we must give it.
// A path is the standard library's one converter that is neither deprecated nor tied to the program's locale.
std::string as_utf8(std::string bytes) {
  const bool is_big_endian = bytes.starts_with("\xFE\xFF");
  if (!is_big_endian && !bytes.starts_with("\xFF\xFE")) return bytes;
  const auto byte = [&](std::size_t at) { return static_cast<unsigned char>(bytes[is_big_endian ? at ^ 1U : at]); };
  std::string text;
  std::u16string line;
  try {
    for (std::size_t at = 2; at + 1 < bytes.size(); at += 2) {
      line += static_cast<char16_t>(byte(at) | byte(at + 1) << 8);
      if (line.back() == u'\n') text += std::filesystem::path(std::exchange(line, {})).string();
    }
    return text + std::filesystem::path(line).string();
  } catch (const std::filesystem::filesystem_error&) {
    throw bad_file("its JSON is malformed: line {} has a damaged UTF-16 character", std::ranges::count(text, '\n') + 1);
  }
}

// Does the two things that nlohmann/json 3.11 cannot. It replaces the words that Python's json writes for numbers that
// are not finite, which the parser refuses. And it limits the values, for each of which the parser allocates: its
// callback could count them, but makes it take quadratic time for an object of objects, as a safetensors header is.
std::string bounded_standard_json(std::string text) {
  constexpr std::pair<std::string_view, std::string_view> kStandIns[] = {
      {"NaN", R"("?")"}, {"-Infinity", R"("?"      )"}, {"Infinity", "null    "}};
  std::size_t values = 0;
  int depth = 0;
  for (std::size_t at = 0; at < text.size(); ++at) {
    for (const auto& [word, stand_in] : kStandIns) {
      if (std::string_view(text).substr(at).starts_with(word)) text.replace(at, word.size(), stand_in);
    }
    const char letter = text[at];
    if (letter == '"') {
      for (++at; at < text.size() && text[at] != '"';) at += text[at] == '\\' ? 2 : 1;
    }
    const bool opens = letter == '[' || letter == '{';
    depth += opens ? 1 : letter == ']' || letter == '}' ? -1 : 0;
    if (depth > kMaxNesting) throw bad_file("its JSON is nested deeper than the limit of {}", kMaxNesting);
    if ((opens || letter == ',') && ++values > kMaxValues)
      throw bad_file("its JSON has more values than the limit of {}", kMaxValues);
  }
  return text;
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
        bounded_standard_json(as_utf8({reinterpret_cast<const char*>(bytes.data()), bytes.size()})));
    JsonDocument parsed;
    text >> parsed.root;
    if (char rest = 0; text >> rest && rest != 0) throw bad_file("its JSON is malformed: more follows its end");
    if (!parsed.root.is_object()) throw bad_file("it is not a JSON object");
    return parsed;
  } catch (const nlohmann::json::exception& error) {
    const std::string_view message = error.what();
    throw Error(ErrorKind::bad_file, "its JSON is malformed: " + printable(message.substr(message.find(']') + 2)));
  }
}

}  // namespace hostmoe::io
