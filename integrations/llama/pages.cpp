#include "integrations/llama/pages.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <fstream>
#include <string>

namespace hostmoe::llama {

void discard_pages(std::span<const std::byte> bytes) {
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  const std::size_t lead = -reinterpret_cast<std::uintptr_t>(bytes.data()) % page;
  if (bytes.size() < lead + page) return;
  madvise(const_cast<std::byte*>(bytes.data()) + lead, (bytes.size() - lead) / page * page, MADV_DONTNEED);
}

void unload_if_mapped(std::span<const std::byte> bytes) {
  const auto address = reinterpret_cast<std::uintptr_t>(bytes.data());
  std::ifstream mappings("/proc/self/maps");
  std::uintptr_t first = 0;
  std::uintptr_t end = 0;
  char dash = 0;
  for (std::string access, rest; std::getline(mappings >> std::hex >> first >> dash >> end >> access, rest);) {
    if (first <= address && address + bytes.size() <= end && access == "r--s") return discard_pages(bytes);
  }
}

}  // namespace hostmoe::llama
