#include "io/fault_guard.hpp"

#include <sys/mman.h>

#include <cerrno>
#include <csignal>
#include <cstdint>

namespace hostmoe::io {

// The handler can take no lock, so entries are never freed, only used again.
struct FaultGuard::Entry {
  std::atomic<bool> is_taken{true};
  std::atomic<std::uint64_t> version{0};  // This is odd while the three members below describe a guarded mapping.
  std::atomic<const std::byte*> start{nullptr};
  std::atomic<std::size_t> size{0};
  std::atomic<std::atomic<bool>*> has_faulted{nullptr};
  Entry* next = nullptr;
};

namespace {

std::atomic<FaultGuard::Entry*> newest_entry{nullptr};

FaultGuard::Entry& take_entry() {
  for (FaultGuard::Entry* entry = newest_entry.load(); entry != nullptr; entry = entry->next) {
    if (!entry->is_taken.load() && !entry->is_taken.exchange(true)) return *entry;
  }
  auto* entry = new FaultGuard::Entry;
  while (!newest_entry.compare_exchange_weak(entry->next, entry)) {
  }
  return *entry;
}

// The entry that holds the address cannot go meanwhile, since the faulting thread is reading its mapping.
bool replace_by_zeros(const void* address) {
  for (const FaultGuard::Entry* entry = newest_entry.load(); entry != nullptr; entry = entry->next) {
    const std::uint64_t version = entry->version.load();
    const std::byte* start = entry->start.load();
    const std::size_t size = entry->size.load();
    const std::size_t offset = reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(start);
    if (version % 2 == 0 || offset >= size || entry->version.load() != version) continue;
    entry->has_faulted.load()->store(true);
    constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
    return mmap(const_cast<std::byte*>(start), size, PROT_READ, kFlags, -1, 0) != MAP_FAILED;
  }
  return false;
}

class BusErrorHandler {
 public:
  BusErrorHandler() {
    struct sigaction own {};
    own.sa_sigaction = handle;
    own.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESTART;
    sigaction(SIGBUS, nullptr, &previous_);
    sigaction(SIGBUS, &own, nullptr);
  }
  BusErrorHandler(const BusErrorHandler&) = delete;
  BusErrorHandler& operator=(const BusErrorHandler&) = delete;

  // The library may be about to be unloaded.
  ~BusErrorHandler() {
    struct sigaction now {};
    if (sigaction(SIGBUS, nullptr, &now) == 0 && now.sa_sigaction == handle) sigaction(SIGBUS, &previous_, nullptr);
  }

 private:
  static void handle(int signal, siginfo_t* info, void* context) {
    const int error = errno;
    if (info->si_code != BUS_ADRERR || !replace_by_zeros(info->si_addr)) pass_on(signal, info, context);
    errno = error;
  }

  static void pass_on(int signal, siginfo_t* info, void* context) {
    const bool recurs = info->si_code > 0 && info->si_code != BUS_MCEERR_AO;  // The instruction will fault again.
    const bool is_ignored = previous_.sa_handler == SIG_IGN;
    if (is_ignored && !recurs) return;
    if (is_ignored || previous_.sa_handler == SIG_DFL || (previous_.sa_flags & SA_RESETHAND) != 0) {
      // Only the kernel can do what these ask for.
      sigaction(signal, &previous_, nullptr);
      if (!recurs) std::raise(signal);
    } else if ((previous_.sa_flags & SA_SIGINFO) != 0) {
      previous_.sa_sigaction(signal, info, context);
    } else {
      previous_.sa_handler(signal);
    }
  }

  static inline struct sigaction previous_ {};
};

}  // namespace

void FaultGuard::arm() { static const BusErrorHandler handler; }

FaultGuard::FaultGuard(std::span<const std::byte> mapping, std::atomic<bool>& has_faulted) : entry_(take_entry()) {
  entry_.start.store(mapping.data());
  entry_.size.store(mapping.size());
  entry_.has_faulted.store(&has_faulted);
  entry_.version.fetch_add(1);
}

FaultGuard::~FaultGuard() {
  entry_.version.fetch_add(1);
  entry_.is_taken.store(false);
}

}  // namespace hostmoe::io
