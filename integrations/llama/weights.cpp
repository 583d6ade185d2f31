#include "integrations/llama/weights.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <optional>

#include "integrations/llama/pages.hpp"

namespace hostmoe::llama {
namespace {

std::optional<Format> format_of(const ggml_tensor& tensor) {
  if (ggml_type_name(tensor.type) == std::string_view("f8_e4m3")) return Format::fp8;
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

Weights::Weights(const ggml_tensor& tensor, Owner owner)
    : name_(tensor.name),
      owner_(owner),
      format_(format_of(tensor).value()),
      projection_count_(is_merged(tensor) ? 2 : 1),
      count_(static_cast<int>(tensor.ne[2])),
      outputs_(static_cast<int>(tensor.ne[1] / projection_count_)),
      inputs_(static_cast<int>(tensor.ne[0])),
      may_be_quantized_(is_models_experts(tensor) && inputs_ % ggml_blck_size(GGML_TYPE_Q8_0) == 0),
      plain_(static_cast<std::byte*>(tensor.data), ggml_nbytes(&tensor)) {}

void Weights::prepare() {
  const std::lock_guard lock(mutex_);
  if (projections_.empty()) pack(plain_);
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

Projection Weights::rows_in(std::span<const std::byte> bytes, int index) const {
  return {.format = format_,
          .data = bytes.subspan(index * matrix_bytes()),
          .expert_stride = projection_count_ * matrix_bytes()};
}

void Weights::pack(std::span<const std::byte> bytes) try {
  if (!workers_) workers_ = Workers::shared();
  const std::optional<Layout> asked = workers_->layout;
  if (owner_ == Owner::hostmoe) {
    pack_as(asked == Layout::widened ? Layout::widened : Layout::packed, bytes);
    return discard_pages(plain_);
  }
  try {
    pack_as(asked.value_or(Layout::in_place), bytes);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::out_of_memory) throw;
    pack_as(Layout::in_place, bytes);  // The memory is full of earlier layers' copies.
  }
} catch (const Error& error) {
  throw Error(error.kind(), fmt::format("hostmoe cannot take {}: {}", name_, error.what()));
}

void Weights::pack_as(Layout layout, std::span<const std::byte> bytes) {
  LayerOptions options{.layout = layout, .from_environment = {.layout = false, .quantize_bits = false}};
  if (may_be_quantized_ && layout != Layout::in_place) options.quantize_bits = workers_->quantize_bits;
  std::vector<Matrices> projections;
  for (int index = 0; index < projection_count_; ++index)
    projections.push_back(workers_->backend.pack(rows_in(bytes, index), count_, outputs_, inputs_, options));
  projections_ = std::move(projections);
  is_in_place_ = layout == Layout::in_place;
  workers_->announce(layout, is_quantized(), owner_ == Owner::ggml);
}

void Weights::unpack(std::size_t offset, std::span<std::byte> bytes) const {
  if (is_quantized())
    throw Error(ErrorKind::unsupported, name_ + " cannot be read back: HOSTMOE_QUANTIZE has changed it");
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
