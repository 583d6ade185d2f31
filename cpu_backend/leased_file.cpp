#include "cpu_backend/leased_file.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>
#include <mutex>
#include <set>
#include <system_error>

namespace hostmoe {
namespace {

// Linux has no use for this signal. Waiting for the usual SIGIO could take one that is meant for the program.
constexpr int kReaderSignal = SIGSTKFLT;

// A child of fork() must close these, or it would keep the leases alive after its parent has been killed. The set is
// never destroyed, since a backend may be a static object too.
std::mutex leased_mutex;
std::set<int>* leased = nullptr;

[[gnu::constructor]] void close_leased_files_in_children() {
  pthread_atfork([] { leased_mutex.lock(); }, [] { leased_mutex.unlock(); },
                 [] {
                   while (leased != nullptr && !leased->empty()) close(leased->extract(leased->begin()).value());
                   leased_mutex.unlock();
                 });
}

int create_unshared(const std::filesystem::path& path) {
  const std::lock_guard lock(leased_mutex);
  if (leased == nullptr) leased = new std::set<int>;
  const int descriptor = open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR);
  if (descriptor < 0) throw std::system_error(errno, std::generic_category());
  leased->insert(descriptor);
  return descriptor;
}

void close_unshared(int descriptor) {
  const std::lock_guard lock(leased_mutex);
  leased->erase(descriptor);
  close(descriptor);
}

}  // namespace

// The file gets its permissions and its name last, because an early reader would make the lease fail. Until then it
// also has another extension, since Prometheus's collector goes by that and opens hidden files too.
LeasedFile::LeasedFile(const std::filesystem::path& path, std::filesystem::perms permissions) {
  const std::filesystem::path hidden = path.parent_path() / fmt::format(".{}.new", path.filename().string());
  unlink(hidden.c_str());
  descriptor_ = create_unshared(hidden);
  const f_owner_ex this_thread{F_OWNER_TID, gettid()};
  const bool is_leased = fcntl(descriptor_, F_SETOWN_EX, &this_thread) == 0 &&
                         fcntl(descriptor_, F_SETSIG, kReaderSignal) == 0 &&
                         fcntl(descriptor_, F_SETLEASE, F_WRLCK) == 0;
  if (is_leased && fchmod(descriptor_, static_cast<mode_t>(permissions)) == 0 &&
      rename(hidden.c_str(), path.c_str()) == 0)
    return;
  const std::error_code error(errno, std::generic_category());
  unlink(hidden.c_str());
  close_unshared(descriptor_);
  if (is_leased) throw std::system_error(error);
  throw std::system_error(error, "its file system grants no lease, as a local one such as /dev/shm does");
}

// Closing alone would not end the lease while a child of vfork() has a copy of the descriptor.
LeasedFile::~LeasedFile() {
  fcntl(descriptor_, F_SETLEASE, F_UNLCK);
  close_unshared(descriptor_);
}

// Once a reader waits, the kernel reports the weaker lease that it wants us to go down to.
bool LeasedFile::has_reader() const { return fcntl(descriptor_, F_GETLEASE) != F_WRLCK; }

void LeasedFile::write(std::string_view contents) const {
  while (!contents.empty()) {
    const ssize_t written = ::write(descriptor_, contents.data(), contents.size());
    if (written <= 0) {
      [[maybe_unused]] const int ignored = ftruncate(descriptor_, 0);
      return;
    }
    contents.remove_prefix(written);
  }
}

void LeasedFile::await_reader() {
  sigset_t awaited;
  sigemptyset(&awaited);
  sigaddset(&awaited, kReaderSignal);
  sigwaitinfo(&awaited, nullptr);
}

void LeasedFile::wake(pthread_t thread) { pthread_kill(thread, kReaderSignal); }

}  // namespace hostmoe
