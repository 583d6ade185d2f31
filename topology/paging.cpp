#include "topology/paging.hpp"

#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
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

void move_pages(std::span<const std::byte> bytes, int node) {
  constexpr std::size_t kPagesAtOnce = 256;
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  std::array<const std::byte*, kPagesAtOnce> pages{};
  std::array<int, kPagesAtOnce> outcomes{};
  std::array<int, kPagesAtOnce> nodes{};
  nodes.fill(node);
  for (std::size_t at = -reinterpret_cast<std::uintptr_t>(bytes.data()) % page; at < bytes.size();) {
    std::size_t count = 0;
    for (; count < kPagesAtOnce && at < bytes.size(); at += page) pages[count++] = &bytes[at];
    syscall(SYS_move_pages, 0, count, pages.data(), nodes.data(), outcomes.data(), 0);
  }
}

std::vector<int> nodes_of_pages(std::span<const std::byte* const> addresses) {
  std::vector<int> nodes(addresses.size(), -1);
  syscall(SYS_move_pages, 0, addresses.size(), addresses.data(), nullptr, nodes.data(), 0);
  return nodes;
}

}  // namespace hostmoe::topology
