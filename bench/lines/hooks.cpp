// Passes what the traced code does on to the simulated machine. GCC and the linker dictate these names.
#include <pthread.h>

#include <chrono>

#include "bench/lines/machine.hpp"

namespace {

using hostmoe::bench::lines::Access;
using hostmoe::bench::lines::touch;

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier, bugprone-macro-parentheses, readability-non-const-parameter)
#define HOSTMOE_PLAIN_HOOKS(bytes)                                                \
  void __tsan_read##bytes(void* address) { touch(Access::load, address, bytes); } \
  void __tsan_write##bytes(void* address) { touch(Access::store, address, bytes); }

#define HOSTMOE_UPDATE_HOOK(bits, name, builtin)                                                                   \
  std::uint##bits##_t __tsan_atomic##bits##_##name(std::uint##bits##_t* address, std::uint##bits##_t value, int) { \
    touch(Access::locked, address, 1);                                                                             \
    return builtin(address, value, __ATOMIC_SEQ_CST);                                                              \
  }

#define HOSTMOE_EXCHANGE_HOOK(bits, strength)                                                                       \
  bool __tsan_atomic##bits##_compare_exchange_##strength(std::uint##bits##_t* address, std::uint##bits##_t* wanted, \
                                                         std::uint##bits##_t value, int, int) {                     \
    touch(Access::locked, address, 1);                                                                              \
    return __atomic_compare_exchange_n(address, wanted, value, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);          \
  }

#define HOSTMOE_ATOMIC_HOOKS(bits)                                                                       \
  std::uint##bits##_t __tsan_atomic##bits##_load(std::uint##bits##_t* address, int) {                    \
    touch(Access::load, address, 1);                                                                     \
    return __atomic_load_n(address, __ATOMIC_SEQ_CST);                                                   \
  }                                                                                                      \
  void __tsan_atomic##bits##_store(std::uint##bits##_t* address, std::uint##bits##_t value, int order) { \
    touch(order == __ATOMIC_SEQ_CST ? Access::locked : Access::store, address, 1);                       \
    __atomic_store_n(address, value, __ATOMIC_SEQ_CST);                                                  \
  }                                                                                                      \
  HOSTMOE_UPDATE_HOOK(bits, exchange, __atomic_exchange_n)                                               \
  HOSTMOE_UPDATE_HOOK(bits, fetch_add, __atomic_fetch_add)                                               \
  HOSTMOE_UPDATE_HOOK(bits, fetch_sub, __atomic_fetch_sub)                                               \
  HOSTMOE_UPDATE_HOOK(bits, fetch_and, __atomic_fetch_and)                                               \
  HOSTMOE_UPDATE_HOOK(bits, fetch_or, __atomic_fetch_or)                                                 \
  HOSTMOE_EXCHANGE_HOOK(bits, weak)                                                                      \
  HOSTMOE_EXCHANGE_HOOK(bits, strong)

extern "C" {

HOSTMOE_PLAIN_HOOKS(1)
HOSTMOE_PLAIN_HOOKS(2)
HOSTMOE_PLAIN_HOOKS(4)
HOSTMOE_PLAIN_HOOKS(8)
HOSTMOE_PLAIN_HOOKS(16)
HOSTMOE_ATOMIC_HOOKS(8)
HOSTMOE_ATOMIC_HOOKS(16)
HOSTMOE_ATOMIC_HOOKS(32)
HOSTMOE_ATOMIC_HOOKS(64)

void __tsan_read_range(void* address, std::size_t bytes) { touch(Access::load, address, bytes); }
void __tsan_write_range(void* address, std::size_t bytes) { touch(Access::store, address, bytes); }
void __tsan_vptr_update(void* address, void* /*value*/) { touch(Access::store, address, 1); }
void __tsan_atomic_thread_fence(int /*order*/) { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
void __tsan_init() {}
void __tsan_func_entry(void* /*caller*/) {}
void __tsan_func_exit() {}

void traced_pause() { hostmoe::bench::lines::pause(); }
void traced_prefetch(const void* address) { touch(Access::prefetch, address, 1); }

void* __real_memmove(void* to, const void* from, std::size_t bytes);
void* __real_memset(void* to, int value, std::size_t bytes);
int __real_pthread_mutex_lock(pthread_mutex_t* mutex);
std::chrono::nanoseconds::rep __real__ZNSt6chrono3_V212steady_clock3nowEv();

void* __wrap_memmove(void* to, const void* from, std::size_t bytes) {
  touch(Access::load, from, bytes);
  touch(Access::store, to, bytes);
  return __real_memmove(to, from, bytes);
}

void* __wrap_memcpy(void* to, const void* from, std::size_t bytes) { return __wrap_memmove(to, from, bytes); }

void* __wrap_memset(void* to, int value, std::size_t bytes) {
  touch(Access::store, to, bytes);
  return __real_memset(to, value, bytes);
}

// A simulated thread must not block for real, since the holder runs only when this one lets it.
int __wrap_pthread_mutex_lock(pthread_mutex_t* mutex) {
  if (!hostmoe::bench::lines::is_simulated()) return __real_pthread_mutex_lock(mutex);
  touch(Access::locked, mutex, 1);
  constexpr std::chrono::nanoseconds kRetry(50);
  while (pthread_mutex_trylock(mutex) != 0) hostmoe::bench::lines::compute_for(kRetry);
  return 0;
}

std::chrono::nanoseconds::rep __wrap__ZNSt6chrono3_V212steady_clock3nowEv() {
  using namespace hostmoe::bench::lines;
  return is_simulated() ? read_clock().count() : __real__ZNSt6chrono3_V212steady_clock3nowEv();
}

}  // extern "C"
// NOLINTEND(bugprone-reserved-identifier, bugprone-macro-parentheses, readability-non-const-parameter)
