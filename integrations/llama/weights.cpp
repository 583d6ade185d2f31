#include "integrations/llama/weights.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <optional>

#include "integrations/llama/pages.hpp"

namespace hostmoe::llama {
namespace {

std::optional<Format> format_of(const ggml_tensor& tensor) {
  const std::optional<Format> format = find_format(ggml_type_name(tensor.type));
  // These come from safetensors. If ggml ever gives a type one of their names, its bytes need not be the same.
  constexpr std::array kNotFromGguf = {Format::fp8, Format::mxfp8, Format::int8, Format::int4};
  if (!format || std::ranges::count(kNotFromGguf, *format) > 0) return std::nullopt;
  return row_bytes(*format, static_cast<int>(tensor.ne[0])) == ggml_row_size(tensor.type, tensor.ne[0]) ? format
                                                                                                        : std::nullopt;
}

bool is_merged(const ggml_tensor& tensor) {
  return std::string_view(tensor.name).ends_with("gate_up_exps.weight") && tensor.ne[1] % 2 == 0;
}

}  // namespace

bool Weights::can_pack(const ggml_tensor& tensor) {
  return tensor.op == GGML_OP_NONE && tensor.view_src == nullptr &&
         std::string_view(tensor.name).find("exps.weight") != std::string_view::npos && tensor.ne[3] == 1 &&
         !ggml_is_empty(&tensor) && ggml_is_contiguous(&tensor) && format_of(tensor);
}

Weights::Weights(const ggml_tensor& tensor)
    : name_(tensor.name),
      format_(format_of(tensor).value()),
      projection_count_(is_merged(tensor) ? 2 : 1),
      count_(static_cast<int>(tensor.ne[2])),
      outputs_(static_cast<int>(tensor.ne[1] / projection_count_)),
      inputs_(static_cast<int>(tensor.ne[0])),
      plain_(static_cast<std::byte*>(tensor.data), ggml_nbytes(&tensor)) {}

const Matrices& Weights::matrices(int index) {
  const std::lock_guard lock(mutex_);
  if (projections_.empty()) pack(plain_);
  return projections_[index];
}

void Weights::write(std::size_t offset, std::span<const std::byte> bytes) {
  const std::lock_guard lock(mutex_);
  if (bytes.size() == plain_.size()) {
    pack(bytes);
    return unload_if_mapped(bytes);
  }
  if (!projections_.empty()) unpack(0, plain_);
  projections_.clear();
  std::ranges::copy(bytes, plain_.subspan(offset).begin());
}

void Weights::read(std::size_t offset, std::span<std::byte> bytes) {
  const std::lock_guard lock(mutex_);
  if (!projections_.empty()) return unpack(offset, bytes);
  std::ranges::copy(plain_.subspan(offset, bytes.size()), bytes.begin());
}

void Weights::reset() {
  const std::lock_guard lock(mutex_);
  projections_.clear();
}

void Weights::pack(std::span<const std::byte> bytes) try {
  if (!workers_) workers_ = Workers::shared();
  std::vector<Matrices> projections;
  for (int index = 0; index < projection_count_; ++index) {
    const Projection rows{.format = format_,
                          .data = bytes.subspan(index * matrix_bytes()),
                          .expert_stride = projection_count_ * matrix_bytes()};
    projections.push_back(workers_->backend.pack(rows, count_, outputs_, inputs_, workers_->packing));
  }
  projections_ = std::move(projections);
  discard_pages(plain_);
} catch (const Error& error) {
  throw Error(error.kind(), fmt::format("hostmoe cannot take {}: {}", name_, error.what()));
}

void Weights::unpack(std::size_t offset, std::span<std::byte> bytes) const {
  for (std::size_t done = 0; done < bytes.size();) {
    const std::size_t matrix = (offset + done) / matrix_bytes();
    const std::size_t skipped = (offset + done) % matrix_bytes();
    const std::size_t count = std::min(matrix_bytes() - skipped, bytes.size() - done);
    const std::vector<std::byte> rows =
        projections_[matrix % projection_count_].unpack(static_cast<int>(matrix / projection_count_));
    std::copy_n(&rows[skipped], count, &bytes[done]);
    done += count;
  }
}

}  // namespace hostmoe::llama
