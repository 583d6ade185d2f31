#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <new>
#include <span>

namespace hostmoe::test {

// An array that ends where an inaccessible page begins, so that reading or writing past it crashes the test.
template <class T>
class Guarded {
 public:
  explicit Guarded(std::size_t count) {
    const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
    const std::size_t usable = (count * sizeof(T) + page - 1) / page * page;
    size_ = usable + 2 * page;
    mapping_ = mmap(nullptr, size_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping_ == MAP_FAILED) throw std::bad_alloc();
    std::byte* start = static_cast<std::byte*>(mapping_) + page;
    mprotect(start, usable, PROT_READ | PROT_WRITE);
    elements_ = {reinterpret_cast<T*>(start + usable) - count, count};
  }
  Guarded(const Guarded&) = delete;
  Guarded& operator=(const Guarded&) = delete;
  ~Guarded() { munmap(mapping_, size_); }

  [[nodiscard]] T* data() const { return elements_.data(); }
  [[nodiscard]] std::span<T> span() const { return elements_; }
  T& operator[](std::size_t index) const { return elements_[index]; }

 private:
  void* mapping_;
  std::size_t size_;
  std::span<T> elements_;
};

}  // namespace hostmoe::test
