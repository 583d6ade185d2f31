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

  // Grows within the capacity, or gives the end back to the system. Only growing throws Error. The last huge page is
  // taken and kept whole, so what has been written there may still be there after growing again.
  void resize(std::size_t bytes);

  // Gives back the pages that begin from this offset on. They stay usable, and are zeros again.
  void discard_from(std::size_t offset);

  [[nodiscard]] std::byte* data() const { return data_.get(); }
  [[nodiscard]] std::size_t size() const { return data_ ? size_ : 0; }
  [[nodiscard]] std::size_t capacity() const { return data_ ? data_.get_deleter().bytes : 0; }

 private:
  struct Unmap {
    std::size_t bytes;
    void operator()(std::byte* data) const;
  };
  [[nodiscard]] std::size_t writable_for(std::size_t size) const;

  std::unique_ptr<std::byte, Unmap> data_;
  PageSize page_size_ = PageSize::small;
  std::size_t size_ = 0;
};

// Whether the kernel gives transparent huge pages to memory that asks for them.
bool huge_pages_available();

}  // namespace hostmoe::topology
