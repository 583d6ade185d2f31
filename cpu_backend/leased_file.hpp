// A regular file whose contents are written only when someone wants to read them. While we hold a lease on it (see
// fcntl(2)), Linux makes every open() of the file wait, and sends us a signal. We then write the contents and give the
// lease up.
//
// A named pipe would make its readers wait too. But two of them would each get a part of the contents, and once its
// writer is killed they would wait for ever. A lease ends with its process, which leaves an empty file.
#pragma once

#include <pthread.h>

#include <filesystem>
#include <string_view>

namespace hostmoe {

class LeasedFile {
 public:
  // Puts an empty file in the place of whatever is at `path`, or throws std::system_error. The calling thread will be
  // told of its readers. It must have blocked its signals, and outlive the file.
  LeasedFile(const std::filesystem::path& path, std::filesystem::perms permissions);
  LeasedFile(const LeasedFile&) = delete;
  LeasedFile& operator=(const LeasedFile&) = delete;

  // Lets the readers in.
  ~LeasedFile();

  [[nodiscard]] bool has_reader() const;

  // The readers get all of the contents or, if the disk is full, nothing.
  void write(std::string_view contents) const;

  // Sleeps until one of the calling thread's files may have a reader, or the thread is woken. Either may come first.
  static void await_reader();
  static void wake(pthread_t thread);

 private:
  int descriptor_;
};

}  // namespace hostmoe
