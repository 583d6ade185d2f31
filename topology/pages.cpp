#include "topology/pages.hpp"

#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <fstream>
#include <string>
#include <system_error>

#include "hostmoe/error.hpp"

namespace hostmoe::topology {

Pages::Pages(std::size_t bytes, PageSize page_size) {
  if (bytes == 0) return;
  constexpr std::size_t kHugePage = std::size_t{2} << 20;
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  // The size is not rounded to huge pages: the tail then takes small ones, and nothing unused becomes resident.
  const std::size_t size = (bytes + page - 1) / page * page;
  void* mapping = mmap(nullptr, size + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) {
    throw Error(ErrorKind::out_of_memory,
                fmt::format("cannot allocate {} bytes: {}", bytes, std::generic_category().message(errno)));
  }
  const std::size_t lead = -reinterpret_cast<std::uintptr_t>(mapping) % kHugePage;
  std::byte* start = static_cast<std::byte*>(mapping) + lead;
  if (lead > 0) munmap(mapping, lead);
  munmap(start + size, kHugePage - lead);
  data_ = {start, Unmap{size}};
  // A refusal is reported through huge_pages_available.
  madvise(start, size, page_size == PageSize::huge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
  // A child cannot use them. Shared with it, they would make fork slow, and be split and moved when next written.
  madvise(start, size, MADV_WIPEONFORK);
}

void Pages::Unmap::operator()(std::byte* data) const { munmap(data, bytes); }

bool huge_pages_available() {
  if (prctl(PR_GET_THP_DISABLE, 0, 0, 0, 0) == 1) return false;  // a parent's choice is inherited
  std::string modes;
  std::getline(std::ifstream("/sys/kernel/mm/transparent_hugepage/enabled"), modes);
  return !modes.empty() && modes.find("[never]") == std::string::npos;
}

}  // namespace hostmoe::topology
