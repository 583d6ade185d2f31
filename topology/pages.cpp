#include "topology/pages.hpp"

#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <fstream>
#include <string>
#include <system_error>

#include "hostmoe/error.hpp"

namespace hostmoe::topology {
namespace {

constexpr std::size_t kHugePage = std::size_t{2} << 20;

// A capacity is not rounded to huge pages: the tail then takes small ones, and nothing unused becomes resident.
std::size_t in_whole_pages(std::size_t bytes) {
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  return (bytes + page - 1) / page * page;
}

[[noreturn]] void throw_no_room(std::size_t bytes) {
  throw Error(ErrorKind::out_of_memory,
              fmt::format("cannot allocate {} bytes: {}", bytes, std::generic_category().message(errno)));
}

}  // namespace

Pages::Pages(std::size_t bytes, PageSize page_size, std::size_t capacity) : page_size_(page_size) {
  const std::size_t size = in_whole_pages(std::max(bytes, capacity));
  if (size == 0) return;
  void* mapping = mmap(nullptr, size + kHugePage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) throw_no_room(size);
  const std::size_t lead = -reinterpret_cast<std::uintptr_t>(mapping) % kHugePage;
  std::byte* start = static_cast<std::byte*>(mapping) + lead;
  if (lead > 0) munmap(mapping, lead);
  munmap(start + size, kHugePage - lead);
  data_ = {start, Unmap{size}};
  // A refusal is reported through huge_pages_available.
  madvise(start, size, page_size == PageSize::huge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
  // A child cannot use them. Shared with it, they would make fork slow, and be split and moved when next written.
  madvise(start, size, MADV_WIPEONFORK);
  resize(bytes);
}

// The kernel gives a huge page only if all of it is writable at the first touch. Otherwise that part would stay on
// small pages even after growing.
std::size_t Pages::writable_for(std::size_t size) const {
  const std::size_t whole = size + -size % kHugePage;
  return page_size_ == PageSize::huge && whole <= capacity() ? whole : size;
}

void Pages::resize(std::size_t bytes) {
  const std::size_t size = in_whole_pages(bytes);
  const std::size_t from = writable_for(size_);
  const std::size_t to = writable_for(size);
  if (to > from && mprotect(data() + from, to - from, PROT_READ | PROT_WRITE) != 0) throw_no_room(bytes);
  if (to < from) {
    madvise(data() + to, from - to, MADV_DONTNEED);
    mprotect(data() + to, from - to, PROT_NONE);
  }
  size_ = size;
}

void Pages::discard_from(std::size_t offset) {
  const std::size_t first = in_whole_pages(offset);
  if (first < size()) madvise(data() + first, size() - first, MADV_DONTNEED);
}

void Pages::Unmap::operator()(std::byte* data) const { munmap(data, bytes); }

bool huge_pages_available() {
  if (prctl(PR_GET_THP_DISABLE, 0, 0, 0, 0) == 1) return false;  // a parent's choice is inherited
  std::string modes;
  std::getline(std::ifstream("/sys/kernel/mm/transparent_hugepage/enabled"), modes);
  return !modes.empty() && modes.find("[never]") == std::string::npos;
}

}  // namespace hostmoe::topology
