#include "io/file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <random>
#include <system_error>
#include <utility>

#include "base/errors.hpp"
#include "io/fault_guard.hpp"

namespace hostmoe::io {
namespace {

std::string last_error() { return std::generic_category().message(errno); }

std::error_code write_parts(const std::filesystem::path& path,
                            std::initializer_list<std::span<const std::byte>> parts) {
  errno = EIO;
  std::ofstream out(path, std::ios::binary);
  for (const auto part : parts) {
    out.write(reinterpret_cast<const char*>(part.data()), static_cast<std::streamsize>(part.size()));
  }
  out.close();
  return out ? std::error_code() : std::error_code(errno, std::generic_category());
}

Mapping owning_mapping(void* data, std::size_t size) {
  return {{static_cast<const std::byte*>(data), size}, {data, [size](void* start) { munmap(start, size); }}};
}

// Also to a file that does not exist yet.
std::filesystem::path follow_links(std::filesystem::path path) {
  constexpr int kMostLinks = 40;  // the kernel's limit
  std::error_code ignored;
  for (int links = 0; std::filesystem::is_symlink(path, ignored); ++links) {
    if (links == kMostLinks) fail(path, "cannot write: it is a loop of symbolic links");
    path = path.parent_path() / std::filesystem::read_symlink(path);
  }
  return path;
}

}  // namespace

// O_NONBLOCK, so that a named pipe is refused instead of waited for.
InputFile::InputFile(const std::filesystem::path& path)
    : path_(path), descriptor_(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (descriptor_ < 0) fail(fmt::format("cannot open: {}", last_error()));
  fstat(descriptor_, &opened_);
}

InputFile::~InputFile() {
  if (is_open()) ::close(descriptor_);
}

void InputFile::close() {
  std::error_code ignored;
  absolute_path_ = std::filesystem::absolute(path_, ignored);
  ::close(std::exchange(descriptor_, -1));
}

// Renaming another file over this one changes neither, and is safe, since the descriptor or the mapping keeps the old
// contents.
void InputFile::check_unchanged() const {
  if (has_faulted_.load()) fail("it has been truncated since it was opened, or the disk could not read it");
  struct stat now {};
  if (is_open()) {
    if (fstat(descriptor_, &now) != 0) fail(last_error());
  } else if (stat(absolute_path_.c_str(), &now) != 0 || now.st_ino != opened_.st_ino || now.st_dev != opened_.st_dev) {
    return;
  }
  if (now.st_size < opened_.st_size) fail("it has been truncated since it was opened");
  if (now.st_size != opened_.st_size || now.st_mtim.tv_sec != opened_.st_mtim.tv_sec ||
      now.st_mtim.tv_nsec != opened_.st_mtim.tv_nsec) {
    fail("it has changed since it was opened");
  }
}

void InputFile::read(std::size_t offset, std::span<std::byte> out) const {
  while (!out.empty()) {
    const ssize_t count = pread(descriptor_, out.data(), out.size(), static_cast<off_t>(offset));
    if (count == 0) fail("it has been truncated since it was opened");
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail(fmt::format("cannot read: {}", last_error()));
    offset += count;
    out = out.subspan(count);
  }
}

SharedFile::SharedFile(const std::filesystem::path& path, bool keeps_descriptor) {
  const auto file = std::make_shared<InputFile>(path);
  file_ = file;
  if (keeps_descriptor) return;
  kept_mapping_ = map().owner;
  file->close();
}

Mapping SharedFile::map() {
  const std::lock_guard lock(mutex_);
  Mapping mapping{bytes_, owner_.lock()};
  if (mapping.owner) {
    file_->check_unchanged();
  } else {
    mapping = InputFile::map_guarded(file_);
    bytes_ = mapping.bytes;
    owner_ = mapping.owner;
  }
  mapping.file = file_;
  return mapping;
}

Mapping InputFile::map() const {
  const struct stat& status = opened_;
  if (!S_ISREG(status.st_mode)) fail(S_ISDIR(status.st_mode) ? "is a directory, not a file" : "is not a regular file");
  if (status.st_size == 0) fail("the file is empty");
  check_unchanged();
  const auto size = static_cast<std::size_t>(status.st_size);
  void* data = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor_, 0);
  if (data == MAP_FAILED) {
    const ErrorKind kind = errno == ENOMEM ? ErrorKind::out_of_memory : ErrorKind::bad_file;
    io::fail(path_, fmt::format("cannot map: {}", last_error()), kind);
  }
  return owning_mapping(data, size);
}

Mapping InputFile::map_guarded(const std::shared_ptr<const InputFile>& file) {
  struct Guarded {
    explicit Guarded(const std::shared_ptr<const InputFile>& input) : file(input), mapping(input->map()) {}

    std::shared_ptr<const InputFile> file;
    Mapping mapping;
    FaultGuard guard{mapping.bytes, file->has_faulted_};
  };
  const auto guarded = std::make_shared<const Guarded>(file);
  return {guarded->mapping.bytes, guarded};
}

void fail(const std::filesystem::path& path, std::string_view cause, ErrorKind kind) {
  throw Error(kind, fmt::format("{}: {}", path.string(), cause));
}

bool Mapping::holds(std::span<const std::byte> some) const {
  return reinterpret_cast<std::uintptr_t>(some.data()) - reinterpret_cast<std::uintptr_t>(bytes.data()) < bytes.size();
}

void Mapping::copy(std::span<const std::byte> some, std::byte* out) const {
  if (file && file->is_open()) return file->read(some.data() - bytes.data(), {out, some.size()});
  if (file) FaultGuard::arm();
  std::ranges::copy(some, out);
  if (file) file->check_unchanged();
}

std::vector<std::byte> Mapping::read(std::span<const std::byte> some) const {
  std::vector<std::byte> copied(some.size());
  copy(some, copied.data());
  return copied;
}

// The pages are the file's and read-only, so dropping a neighbour's share of one loses nothing.
void Mapping::release(std::span<const std::byte> some) const {
  if (!owner || some.empty() || !holds(some)) return;
  const std::size_t offset = some.data() - bytes.data();
  static const auto kPage = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  auto* start = const_cast<std::byte*>(some.data() - offset % kPage);
  // Bytes beyond the mapping are not ours to drop.
  madvise(start, std::min(some.size(), bytes.size() - offset) + offset % kPage, MADV_DONTNEED);
}

Mapping map_zeros(std::size_t size) {
  void* data = mmap(nullptr, size, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (data == MAP_FAILED) throw bad_file("its header states {} bytes, which cannot be mapped: {}", size, last_error());
  return owning_mapping(data, size);
}

bool is_lfs_pointer(std::span<const std::byte> start) {
  return std::string_view(reinterpret_cast<const char*>(start.data()), start.size())
      .starts_with("version https://git-lfs");
}

void refuse_lfs_pointer(std::span<const std::byte> start) {
  if (is_lfs_pointer(start)) throw bad_file("this is a Git LFS pointer, not the file itself: run 'git lfs pull'");
}

void replace_file(const std::filesystem::path& path, std::initializer_list<std::span<const std::byte>> parts) {
  namespace fs = std::filesystem;
  std::error_code ignored;
  std::error_code error;
  const fs::file_status status = fs::status(path, ignored);
  if (fs::exists(status) && !fs::is_regular_file(status)) {
    error = write_parts(path, parts);  // a pipe or a device must not be renamed over
  } else {
    const fs::path target = follow_links(path);
    std::random_device random;  // process ids repeat between containers that share a folder
    const fs::path temporary = target.parent_path() / fmt::format(".hostmoe-{:08x}{:08x}.partial", random(), random());
    error = write_parts(temporary, parts);
    if (!error && fs::exists(status)) fs::permissions(temporary, status.permissions(), ignored);
    if (!error) fs::rename(temporary, target, error);
    if (error) fs::remove(temporary, ignored);
  }
  if (error) throw bad_file("{}: cannot write: {}", path.string(), error.message());
}

std::string printable(std::string_view text) {
  constexpr std::size_t kLongest = 200;
  std::string out;
  for (const char letter : text.substr(0, kLongest)) {
    const auto code = static_cast<unsigned char>(letter);
    out += code >= 0x20 && code < 0x7F ? std::string(1, letter) : fmt::format("\\x{:02x}", code);
  }
  return text.size() > kLongest ? out + "..." : out;
}

}  // namespace hostmoe::io
