// An argument that came through DLPack, without a copy. Its checks raise exceptions that name it.
#pragma once

#include <dlpack/dlpack.h>
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <span>
#include <string_view>

#include "hostmoe/batch.hpp"

namespace hostmoe::python {

namespace nb = nanobind;

constexpr nb::dlpack::dtype element_type(nb::dlpack::dtype_code code, std::uint8_t bits) {
  return {static_cast<std::uint8_t>(code), bits, 1};
}

inline constexpr auto kBfloat16 = element_type(nb::dlpack::dtype_code::Bfloat, 16);
inline constexpr auto kFloat16 = element_type(nb::dlpack::dtype_code::Float, 16);

// Who will use the memory. For a blocking call, the arguments keep it alive.
enum class Reader { blocking_call, cpu, stream };

// It keeps the memory alive, and must be destroyed with the GIL.
class Array {
 public:
  static constexpr std::int64_t kAny = -1;

  Array() = default;
  Array(const char* name, nb::handle object, Reader reader, bool written = false);

  [[nodiscard]] const char* name() const { return name_; }
  [[nodiscard]] nb::dlpack::dtype type() const { return tensor_.dtype; }
  [[nodiscard]] int dimensions() const { return tensor_.ndim; }
  [[nodiscard]] std::int64_t size(int dimension) const { return tensor_.shape[dimension]; }
  [[nodiscard]] std::int64_t stride_bytes(int dimension) const;

  // From the first element to the end of the last. No stride may be negative.
  [[nodiscard]] std::span<const std::byte> bytes() const;

  [[nodiscard]] bool is_on_device() const { return tensor_.device.device_type == nb::device::cuda::value; }

  // Whether its memory, if it were released now, could be reused only behind what is already on that stream.
  [[nodiscard]] bool is_freed_in_order_of(void* stream) const;

  [[nodiscard]] DType float_type() const;
  [[nodiscard]] DType index_type() const;

  // That shape, and row-major without gaps from dimension `first_dense` on.
  void require_shape(std::initializer_list<std::int64_t> shape, int first_dense = 0) const;
  void require_dense(int first_dense = 0) const;
  void require_aligned() const;
  [[noreturn]] void refuse_type(std::string_view wanted) const;

 private:
  // Both return whether the memory is writable.
  bool import_through_c(const DLPackExchangeAPI& api, nb::handle object, bool borrows);
  bool import_through_python(nb::handle given, Reader reader, bool written);

  void require_device(Reader reader) const;
  [[nodiscard]] bool empty() const;
  [[nodiscard]] std::int64_t element_size() const { return tensor_.dtype.bits / 8; }
  [[nodiscard]] const std::byte* data() const {
    return static_cast<const std::byte*>(tensor_.data) + tensor_.byte_offset;
  }

  const char* name_ = nullptr;
  nb::dlpack::dltensor tensor_;
  std::shared_ptr<void> owner_;
  const DLPackExchangeAPI* api_ = nullptr;
};

// An array of the same kind, type and device, in the given shape.
nb::object new_matrix_like(nb::handle example, std::int64_t rows, std::int64_t columns);

}  // namespace hostmoe::python
