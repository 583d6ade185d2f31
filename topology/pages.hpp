// Anonymous memory straight from the kernel, so that it can be bound to a node before it is touched.
#pragma once

#include <cstddef>
#include <memory>

namespace hostmoe::topology {

enum class PageSize { huge, small };

class Pages {
 public:
  Pages() = default;

  // The memory is zeroed. Huge pages are only a request. Throws Error if there is no room.
  // Addresses, but no memory, are set aside for `capacity` bytes if that is more.
  explicit Pages(std::size_t bytes, PageSize page_size = PageSize::huge, std::size_t capacity = 0);

  // Grows within the capacity, or gives the end back to the system. Only growing throws Error.
  void resize(std::size_t bytes);

  [[nodiscard]] std::byte* data() const { return data_.get(); }
  [[nodiscard]] std::size_t size() const { return data_ ? size_ : 0; }
  [[nodiscard]] std::size_t capacity() const { return data_ ? data_.get_deleter().bytes : 0; }

 private:
  struct Unmap {
    std::size_t bytes;
    void operator()(std::byte* data) const;
  };
  std::unique_ptr<std::byte, Unmap> data_;
  std::size_t size_ = 0;
};

// Whether the kernel gives transparent huge pages to memory that asks for them.
bool huge_pages_available();

}  // namespace hostmoe::topology
