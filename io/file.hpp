// Whole files, read through mappings and written all at once.
#pragma once

#include <sys/stat.h>

#include <atomic>
#include <cstddef>
#include <filesystem>
#include <initializer_list>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/errors.hpp"

namespace hostmoe::io {

// Throws an Error that starts with the path.
[[noreturn]] void fail(const std::filesystem::path& path, std::string_view cause, ErrorKind kind = ErrorKind::bad_file);

class InputFile;

struct Mapping {
  std::span<const std::byte> bytes;
  std::shared_ptr<const void> owner;  // unmaps, which also takes the pages read out of the resident set

  std::shared_ptr<const InputFile> file{};  // This is null unless the mapping is a SharedFile's.

  [[nodiscard]] bool holds(std::span<const std::byte> some) const;

  // These copy bytes that it holds. If it knows its file, a truncation is an Error and not a SIGBUS.
  void copy(std::span<const std::byte> some, std::byte* out) const;
  [[nodiscard]] std::vector<std::byte> read(std::span<const std::byte> some) const;

  // Takes those pages out of the resident set. It ignores bytes that are not mapped here.
  void release(std::span<const std::byte> some) const;
};

// An open regular file. Its errors are Errors that start with its path.
class InputFile {
 public:
  explicit InputFile(const std::filesystem::path& path);
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;
  ~InputFile();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

  // Both throw Error if the file has another size or time of modification than when it was opened.
  void check_unchanged() const;
  [[nodiscard]] Mapping map() const;

  // The same, under a FaultGuard. After a fault, every check throws.
  [[nodiscard]] static Mapping map_guarded(const std::shared_ptr<const InputFile>& file);

  // Gives up the descriptor, after which it can only be checked.
  void close();
  [[nodiscard]] bool is_open() const { return descriptor_ >= 0; }

  void read(std::size_t offset, std::span<std::byte> out) const;

  [[noreturn]] void fail(std::string_view cause) const { io::fail(path_, cause); }

 private:
  std::filesystem::path path_;
  std::filesystem::path absolute_path_;  // A closed file is checked by this, since the program may change its folder.
  int descriptor_;
  struct stat opened_ {};
  mutable std::atomic<bool> has_faulted_{false};
};

// A file that is mapped at most once at a time, however many users it has. Any thread may use it.
class SharedFile {
 public:
  // Without a descriptor, it is mapped at once and stays so.
  SharedFile(const std::filesystem::path& path, bool keeps_descriptor);

  [[nodiscard]] Mapping map();

 private:
  std::shared_ptr<const InputFile> file_;
  std::mutex mutex_;
  std::span<const std::byte> bytes_;
  std::weak_ptr<const void> owner_;
  std::shared_ptr<const void> kept_mapping_;
};

// They take addresses, but no memory.
Mapping map_zeros(std::size_t size);

// Writes the parts in a row. If that fails, what was at the path is untouched and nothing is left behind.
void replace_file(const std::filesystem::path& path, std::initializer_list<std::span<const std::byte>> parts);

// A clone without Git LFS has a pointer in place of each large file. The second function throws Error for one.
bool is_lfs_pointer(std::span<const std::byte> start);
void refuse_lfs_pointer(std::span<const std::byte> start);

// So much of a file's start tells what kind it is.
inline constexpr std::size_t kSignatureBytes = 32;

// Text from a file, made safe for a terminal: control characters are escaped and the length is bounded.
std::string printable(std::string_view text);

}  // namespace hostmoe::io
