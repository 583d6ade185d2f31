#include "python/binding/gil.hpp"

#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>
#include <unwind.h>

#include <bit>
#include <new>
#include <utility>

// The Linux Standard Base specifies these two and glibc exports them, but its headers no longer declare them. No
// declared function can do their job: see guard_thread_at_exit. NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" void _pthread_cleanup_push(_pthread_cleanup_buffer* buffer, void (*handler)(void*), void* argument) noexcept;
extern "C" void _pthread_cleanup_pop(_pthread_cleanup_buffer* buffer, int execute) noexcept;
// NOLINTEND(bugprone-reserved-identifier)

namespace hostmoe::python {
namespace {

const void* library_at(const void* address) {
  Dl_info found{};
  return dladdr(address, &found) != 0 ? found.dli_fbase : nullptr;
}

// The innermost frames are the handler's own, so only those beyond the first foreign frame count.
bool is_inside_extension() {
  struct Search {
    const void* extension = library_at(reinterpret_cast<const void*>(&is_inside_extension));
    bool has_left = false;
    bool has_returned = false;
  } search;
  const auto visit = [](_Unwind_Context* frame, void* state) {
    auto& own = *static_cast<Search*>(state);
    const bool is_ours = library_at(std::bit_cast<const void*>(_Unwind_GetIP(frame))) == own.extension;
    own.has_returned |= own.has_left && is_ours;
    own.has_left |= !is_ours;
    return _URC_NO_REASON;
  };
  _Unwind_Backtrace(visit, &search);
  return search.has_returned;
}

// Python counts as no longer initialized from the moment at which it begins to end its daemon threads.
void sleep_if_finalizing(void* /*unused*/) {
  if (Py_IsInitialized() != 0 || !is_inside_extension()) return;
  while (true) pause();
}

// This is a plain pointer, so that it can still be read after the thread's destructors have run, as in an exit handler.
thread_local _pthread_cleanup_buffer* thread_buffer = nullptr;

struct BufferOwner {
  BufferOwner() { thread_buffer = new (std::nothrow) _pthread_cleanup_buffer{}; }
  BufferOwner(const BufferOwner&) = delete;
  BufferOwner& operator=(const BufferOwner&) = delete;
  ~BufferOwner() {
    if (thread_buffer != nullptr) _pthread_cleanup_pop(thread_buffer, 0);
    delete std::exchange(thread_buffer, nullptr);
  }
};

}  // namespace

// glibc runs a handler of this kind as soon as the unwinder has passed the handler's buffer, and it regards a buffer
// outside the thread's stack as passed already. So with the buffer on the heap, the handler runs before any frame is
// unwound. The public pthread_cleanup_push runs its handler only when the unwinder reaches the frame that pushed it. By
// then the frames inside it have run their destructors without the GIL, or a noexcept one has aborted the process.
void guard_thread_at_exit() noexcept {
  thread_local const BufferOwner owner;
  if (thread_buffer == nullptr) return;
  // It is pushed every time, because a longjmp makes glibc forget it. It must then not point back at itself.
  _pthread_cleanup_push(thread_buffer, sleep_if_finalizing, nullptr);
  thread_buffer->__prev = nullptr;
}

void WithoutGil::check_signals() {
  if (innermost_ == nullptr) return;
  innermost_->with_gil([] {
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  });
}

}  // namespace hostmoe::python
