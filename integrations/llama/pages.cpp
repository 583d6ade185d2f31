#include "integrations/llama/pages.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <fstream>
#include <string>
#include <utility>
#include <vector>

namespace hostmoe::llama {
namespace {

std::atomic<std::uint64_t> mapped_bytes_given_up;

struct Mapping {
  std::uintptr_t first = 0;
  std::uintptr_t end = 0;
  GgmlPages::Kind kind{};
};

std::vector<Mapping> read_mappings() {
  using Kind = GgmlPages::Kind;
  std::vector<Mapping> mappings;
  std::ifstream lines("/proc/self/maps");
  Mapping each;
  char dash = 0;
  for (std::string access, offset, device, inode, path; std::getline(
           lines >> std::hex >> each.first >> dash >> each.end >> access >> offset >> device >> inode, path);) {
    each.kind = access == "r--s" ? Kind::mapped_file : access == "rw-p" && inode == "0" ? Kind::anonymous : Kind::other;
    mappings.push_back(each);
  }
  return mappings;
}

}  // namespace

GgmlPages::GgmlPages(std::span<std::byte> bytes) {
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  const std::size_t lead = -reinterpret_cast<std::uintptr_t>(bytes.data()) % page;
  if (bytes.size() < lead + page) return;
  pages_ = bytes.subspan(lead, (bytes.size() - lead) / page * page);
  std::uintptr_t next = reinterpret_cast<std::uintptr_t>(pages_.data());
  const std::uintptr_t end = next + pages_.size();
  // Advice and locks split a mapping, so the pages may lie in several.
  for (bool is_first = true; const Mapping& mapping : read_mappings()) {
    if (next >= end || mapping.first > next || mapping.end <= next) continue;
    kind_ = std::exchange(is_first, false) || kind_ == mapping.kind ? mapping.kind : Kind::other;
    next = mapping.end;
  }
  // This does nothing on Linux, but it is refused for locked pages.
  were_locked_ = msync(pages_.data(), pages_.size(), MS_INVALIDATE) != 0 && errno == EBUSY;
}

void GgmlPages::give_up() {
  if (kind_ == Kind::other || std::exchange(are_given_up_, true)) return;
  if (were_locked_) munlock(pages_.data(), pages_.size());
  madvise(pages_.data(), pages_.size(), MADV_DONTNEED);
  if (kind_ == Kind::anonymous) mprotect(pages_.data(), pages_.size(), PROT_NONE);
  if (kind_ == Kind::mapped_file) mapped_bytes_given_up += pages_.size();
}

void GgmlPages::take_back() {
  if (!std::exchange(are_given_up_, false)) return;
  if (kind_ == Kind::anonymous) mprotect(pages_.data(), pages_.size(), PROT_READ | PROT_WRITE);
  if (kind_ == Kind::mapped_file) mapped_bytes_given_up -= pages_.size();
}

std::uint64_t GgmlPages::mapped_bytes_in_use() {
  std::uint64_t bytes = 0;
  for (const Mapping& mapping : read_mappings())
    bytes += mapping.kind == Kind::mapped_file ? mapping.end - mapping.first : 0;
  return bytes - std::min<std::uint64_t>(bytes, mapped_bytes_given_up);
}

}  // namespace hostmoe::llama
