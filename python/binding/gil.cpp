#include "python/binding/gil.hpp"

#include <pthread.h>
#include <unistd.h>

#include <memory>
#include <new>

// The Linux Standard Base specifies these two, but glibc's headers no longer declare them.
// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" void _pthread_cleanup_push(_pthread_cleanup_buffer* buffer, void (*handler)(void*), void* argument) noexcept;
extern "C" void _pthread_cleanup_pop(_pthread_cleanup_buffer* buffer, int execute) noexcept;
// NOLINTEND(bugprone-reserved-identifier)

namespace hostmoe::python {
namespace {

void sleep_if_finalizing(void* /*unused*/) {
#if PY_VERSION_HEX >= 0x030D0000
  while (Py_IsFinalizing() != 0) pause();
#else
  while (_Py_IsFinalizing() != 0) pause();
#endif
}

struct PopAndDelete {
  void operator()(_pthread_cleanup_buffer* buffer) const {
    _pthread_cleanup_pop(buffer, 0);
    delete buffer;
  }
};

}  // namespace

// glibc runs such a handler as soon as the unwinder is beyond the handler's buffer, and it takes a buffer outside the
// thread's stack to be behind every frame. So one on the heap runs before any frame is unwound. The usual
// pthread_cleanup_push would come too late, since in C++ it is a destructor.
void guard_thread_at_exit() noexcept {
  if constexpr (PY_VERSION_HEX >= 0x030E0000) return;
  thread_local const std::unique_ptr<_pthread_cleanup_buffer, PopAndDelete> buffer(new (std::nothrow)
                                                                                       _pthread_cleanup_buffer{});
  if (!buffer) return;
  // It is pushed every time, because a longjmp makes glibc forget it. It must then not point back at itself.
  _pthread_cleanup_push(buffer.get(), sleep_if_finalizing, nullptr);
  buffer->__prev = nullptr;
}

}  // namespace hostmoe::python
