#include "topology/paging.hpp"

#include <fcntl.h>
#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <cstdint>

namespace hostmoe::topology {
namespace {

std::span<std::byte> from_page_start(std::span<const std::byte> bytes) {
  const std::size_t lead = reinterpret_cast<std::uintptr_t>(bytes.data()) % sysconf(_SC_PAGESIZE);
  return {const_cast<std::byte*>(bytes.data()) - lead, bytes.size() + lead};
}

void advise(std::span<const std::byte> bytes, int advice) {
  if (bytes.empty()) return;
  const std::span pages = from_page_start(bytes);
  madvise(pages.data(), pages.size(), advice);
}

long blocks_read_by_this_thread() {
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  return usage.ru_inblock;
}

// Docker's default profile refuses move_pages to every container, but allows mbind and get_mempolicy with CAP_SYS_NICE.
bool was_refused(long result) { return result < 0 && (errno == EPERM || errno == ENOSYS); }

// Moves whole pages by giving them a policy for a moment. Once the old one is back, the mapping's parts join again.
void move_by_policy(const std::byte* first, std::size_t bytes, int node) {
  constexpr std::size_t kMostNodes = 1024;  // This is the kernel's limit.
  constexpr std::size_t kWordBits = CHAR_BIT * sizeof(unsigned long);
  using Nodes = std::array<unsigned long, kMostNodes / kWordBits>;
  int old_mode = 0;
  Nodes old_nodes{};
  if (syscall(SYS_get_mempolicy, &old_mode, old_nodes.data(), kMostNodes, first, MPOL_F_ADDR) != 0) return;
  Nodes nodes{};
  nodes.at(node / kWordBits) = 1UL << node % kWordBits;
  // The kernel takes one bit fewer than it is told.
  syscall(SYS_mbind, first, bytes, MPOL_PREFERRED, nodes.data(), kMostNodes + 1, MPOL_MF_MOVE);
  syscall(SYS_mbind, first, bytes, old_mode, old_nodes.data(), kMostNodes + 1, 0);
}

// The file has a word for each page, whose top bit says so.
bool is_mapped_in(const std::byte* address) {
  const int file = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
  if (file < 0) return false;
  std::uint64_t entry = 0;
  const std::size_t page = reinterpret_cast<std::uintptr_t>(address) / sysconf(_SC_PAGESIZE);
  const bool was_read = pread(file, &entry, sizeof entry, static_cast<off_t>(page * sizeof entry)) > 0;
  close(file);
  return was_read && entry >> 63U != 0;
}

}  // namespace

// mincore cannot tell what was missing, since it calls every page resident in a file that the user may not write.
bool request_pages(std::span<const std::byte> bytes) {
  if (bytes.empty()) return false;
  // The kernel cuts a request down to the device's readahead, which is this much by default.
  constexpr std::size_t kLongestRequest = std::size_t{128} << 10;
  const long before = blocks_read_by_this_thread();
  const std::span pages = from_page_start(bytes);
  for (std::size_t at = 0; at < pages.size(); at += kLongestRequest) {
    madvise(&pages[at], std::min(kLongestRequest, pages.size() - at), MADV_WILLNEED);
  }
  return blocks_read_by_this_thread() != before;
}

void await_pages(std::span<const std::byte> bytes) {
  constexpr int kPopulateRead = 22;  // This is MADV_POPULATE_READ, which older headers lack.
  advise(bytes, kPopulateRead);
}

void cool_pages(std::span<const std::byte> bytes) {
  constexpr int kCold = 20;  // This is MADV_COLD, from Linux 5.4, which older headers lack.
  advise(bytes, kCold);
}

// The kernel splits a large page when only a part of it is to be cooled. The next read warms that part again.
void split_page(const std::byte* address) { cool_pages({address, 1}); }

void stop_joining_pages(std::span<const std::byte> bytes) { advise(bytes, MADV_NOHUGEPAGE); }

void move_pages(std::span<const std::byte> bytes, int node) {
  constexpr std::size_t kPagesAtOnce = 256;
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  std::array<const std::byte*, kPagesAtOnce> pages{};
  std::array<int, kPagesAtOnce> outcomes{};
  std::array<int, kPagesAtOnce> nodes{};
  nodes.fill(node);
  for (std::size_t at = -reinterpret_cast<std::uintptr_t>(bytes.data()) % page; at < bytes.size();) {
    const std::span<const std::byte> rest = bytes.subspan(at);
    std::size_t count = 0;
    for (; count < kPagesAtOnce && at < bytes.size(); at += page) pages[count++] = &bytes[at];
    if (was_refused(syscall(SYS_move_pages, 0, count, pages.data(), nodes.data(), outcomes.data(), 0)))
      return move_by_policy(rest.data(), rest.size(), node);
  }
}

// Even a move that finds nothing to do interrupts the other CPUs, which asking does not.
void move_page(const std::byte* address, int node) {
  if (node_of_page(address) != node) move_pages(from_page_start({address, 1}), node);
}

std::optional<int> node_of_page(const std::byte* address) {
  int node = -1;
  // get_mempolicy would bring in a page that is missing, from the disk if need be.
  if (was_refused(syscall(SYS_move_pages, 0, std::size_t{1}, &address, nullptr, &node, 0)) && is_mapped_in(address))
    syscall(SYS_get_mempolicy, &node, nullptr, std::size_t{0}, address, MPOL_F_NODE | MPOL_F_ADDR);
  return node >= 0 ? std::optional(node) : std::nullopt;
}

}  // namespace hostmoe::topology
