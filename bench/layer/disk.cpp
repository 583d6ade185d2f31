#include "bench/layer/disk.hpp"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <thread>
#include <vector>

#include "base/errors.hpp"
#include "base/rounding.hpp"
#include "bench/statistics.hpp"
#include "topology/pages.hpp"

namespace hostmoe::bench {

void drop_from_page_cache(Files files) {
  for (const std::filesystem::path& path : files) {
    const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
    if (file < 0) continue;
    fdatasync(file);  // Pages that have yet to be written would stay.
    posix_fadvise(file, 0, 0, POSIX_FADV_DONTNEED);
    close(file);
  }
}

double bytes_read_from_storage() {
  constexpr double kBlockBytes = 512;
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return kBlockBytes * static_cast<double>(usage.ru_inblock);
}

double time_reads(Files files, int extents, std::size_t extent_bytes, Reading reading, fixtures::Random& random) {
  constexpr int kThreads = 8;  // With extents of megabytes, so many fill any device's queue.
  constexpr std::size_t kAlignment = 4096;
  const std::filesystem::path& path =
      *std::ranges::max_element(files, {}, [](const auto& each) { return file_size(each); });
  const std::size_t size = file_size(path);
  const std::size_t length = round_up(std::min(extent_bytes, size), kAlignment);
  std::vector<std::size_t> offsets(extents);
  for (std::size_t& offset : offsets) offset = random() % (size - std::min(length, size) + 1) / kAlignment * kAlignment;
  const topology::Pages buffers(kThreads * length);
  std::fill_n(buffers.data(), buffers.size(), std::byte{});

  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC | (reading == Reading::direct ? O_DIRECT : 0));
  posix_fadvise(file, 0, 0, POSIX_FADV_RANDOM);
  std::atomic<int> next{0};
  std::atomic<bool> failed{false};
  const Clock::time_point start = Clock::now();
  {
    std::vector<std::jthread> threads;
    for (int thread = 0; thread < kThreads; ++thread) {
      threads.emplace_back([&, thread] {
        for (int index = 0; (index = next.fetch_add(1)) < extents;) {
          if (pread(file, buffers.data() + thread * length, length, static_cast<off_t>(offsets[index])) <= 0)
            failed = true;
        }
      });
    }
  }
  const double seconds = seconds_since(start);
  if (file >= 0) close(file);
  if (failed) throw other_error("{}: cannot time reading it from the disk", path.string());
  return seconds;
}

}  // namespace hostmoe::bench
