#include "integrations/llama/weights.hpp"

#include <algorithm>
#include <array>
#include <optional>

#include "base/errors.hpp"
#include "cpu_backend/plugin_support.hpp"
#include "settings/table.hpp"

namespace hostmoe::llama {
namespace {

bool is_16_bit(Format format) { return format == Format::f16 || format == Format::bf16; }

bool is_merged(const Tensor& tensor) {
  return std::string_view(tensor.name).ends_with("gate_up_exps.weight") && tensor.ne[1] % 2 == 0;
}

}  // namespace

std::optional<Format> Weights::format_of(const Tensor& tensor) {
  if (ggml.type_name(tensor.type) == std::string_view("f8_e4m3")) return Format::fp8;
  const std::optional<Format> format = find_format(ggml.type_name(tensor.type));
  // These come from safetensors. If ggml ever gives a type one of their names, its bytes need not be the same.
  constexpr std::array kNotFromGguf = {Format::fp8, Format::mxfp8, Format::int8, Format::int4};
  if (!format || std::ranges::count(kNotFromGguf, *format) > 0) return std::nullopt;
  const bool has_same_size =
      row_bytes(*format, static_cast<int>(tensor.ne[0])) == ggml.row_size(tensor.type, tensor.ne[0]);
  return has_same_size ? format : std::nullopt;
}

bool Weights::can_hold(const Tensor& tensor) {
  return tensor.op() == Op::none && tensor.view_src == nullptr && is_models_experts(tensor) && tensor.ne[3] == 1 &&
         values_in(tensor) > 0 && ggml.is_contiguous(&tensor) && format_of(tensor);
}

Weights::Weights(const Tensor& tensor)
    : name_(tensor.name),
      format_(format_of(tensor).value()),
      projection_count_(is_merged(tensor) ? 2 : 1),
      count_(static_cast<int>(tensor.ne[2])),
      outputs_(static_cast<int>(tensor.ne[1] / projection_count_)),
      inputs_(static_cast<int>(tensor.ne[0])),
      plain_(static_cast<std::byte*>(tensor.data), ggml.nbytes(&tensor)),
      offer_(offer_for(tensor)),
      pages_(plain_) {}

std::shared_ptr<const Held> Weights::hold(std::int64_t routes) {
  const std::lock_guard lock(mutex_);
  // A child of fork() has neither its parent's workers nor their memory.
  if (workers_ && workers_->are_inherited() && !pages_.are_lost()) {
    pages_.take_back();
    held_.reset();
    workers_.reset();
  }
  if (!workers_) workers_ = Workers::shared();
  if (!workers_->beat_ggml()) return nullptr;
  const bool is_slow_float = format_ == Format::f32 || format_ == Format::f16 || format_ == Format::fp8;
  if (workers_->are_on_sse4() && is_slow_float && workers_->quantize_bits == 0) {
    workers_->say_once("each F32, F16 or FP8 tensor is left to ggml, which is faster for those without AVX2");
    return nullptr;
  }
  if (!held_) naming_errors("cannot take " + name_, [this] { take(); });
  // On sse4, arithmetic limits both sides, and packing a panel for a single token costs more than it gains.
  if (workers_->are_on_sse4() && held_->is_in_place && routes < 2 * std::int64_t{count_}) return nullptr;
  // Where ggml reads floats at the speed of memory, we gain in place only if tokens share an expert.
  const bool is_level_at_16_bits = is_16_bit(format_) && !workers_->are_on_avx2();
  const std::int64_t least_tokens_per_expert = is_level_at_16_bits ? 2 : format_ == Format::f32 ? 3 : 0;
  return held_->is_in_place && routes < least_tokens_per_expert * count_ ? nullptr : held_;
}

void Weights::give_back(Reason reason) {
  const std::lock_guard lock(mutex_);
  if (reason == Reason::is_read_by_ggml && offer_ != Offer::forbidden) offer_ = Offer::none;
  if (reason == Reason::is_read_by_ggml && !pages_.are_lost()) return;
  if (pages_.are_lost()) {
    std::vector<std::byte> bytes(plain_.size());  // If unpacking fails, the pages must stay inaccessible.
    unpack(0, bytes);
    pages_.take_back();
    std::ranges::copy(bytes, plain_.begin());
  }
  held_.reset();
}

void Weights::read(std::size_t offset, std::span<std::byte> bytes) const {
  const std::lock_guard lock(mutex_);
  if (pages_.are_lost()) return unpack(offset, bytes);
  std::ranges::copy(plain_.subspan(offset, bytes.size()), bytes.begin());
}

bool Weights::may_replace_ggmls_copy() const {
  return pages_.kind() == GgmlPages::Kind::mapped_file
             ? offer_ == Offer::alone || offer_ == Offer::beside_gpu
             : pages_.kind() == GgmlPages::Kind::anonymous && offer_ == Offer::alone;
}

// Without AVX2, ggml computes a few tokens of floats faster than we do, and it needs its own copy for that.
bool Weights::is_meant_to_stay() const {
  return offer_ == Offer::forbidden || (workers_->are_on_sse4() && is_16_bit(format_) && workers_->quantize_bits == 0);
}

void Weights::take() {
  mark_as_taken(name_, plain_.size());
  TensorFacts facts{{format_, static_cast<double>(plain_.size()), !may_replace_ggmls_copy()},
                    pages_.kind() == GgmlPages::Kind::mapped_file && !pages_.were_locked()};
  const bool source_stays = facts.weights.source_stays;
  Layout layout = workers_->layout;
  const bool is_chosen = layout == Layout::automatic;
  const bool wants_copy = is_chosen ? !is_meant_to_stay() && !source_stays : layout != Layout::in_place;
  Held held;
  try {
    if (is_chosen) layout = is_meant_to_stay() ? Layout::in_place : workers_->layouts.choose(facts);
    held = held_as(layout);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::out_of_memory) throw;
    held = held_as(layout = Layout::in_place);  // The memory is full of earlier layers' copies.
  }

  std::string how(settings::name_of(layout));
  if (const Format format = held.sources.front().format; format != format_) {
    how += fmt::format(" and quantized to {} bits", workers_->quantize_bits);
    const std::size_t bytes = plain_.size() / row_bytes(format_, inputs_) * row_bytes(format, inputs_);
    facts.weights = {format, static_cast<double>(bytes), source_stays};
  }
  if (source_stays) how += " beside llama.cpp's copy";
  if (held.is_in_place) how = wants_copy ? "in place for lack of memory" : "in place";
  held.entry = workers_->layouts.enter(facts, layout, how);
  held_ = std::make_shared<Held>(std::move(held));
  if (layout != Layout::in_place && !source_stays) {
    Workers::stop_reading_ahead();
    pages_.give_up();
  }
  workers_->note_new_weights();
  if (!pages_.were_locked()) return;
  try {
    for (const Matrices& matrices : held_->matrices) detail::lock_in_memory(matrices);
  } catch (const Error&) {
    workers_->say_once("the packed experts could not be locked in memory. Raise `ulimit -l`.");
  }
}

Held Weights::held_as(Layout layout) const {
  constexpr int kQuantizedBlock = 32;  // Matrices need rows of whole blocks to quantize them.
  LayerOptions options{.layout = layout, .from_environment = {.layout = false, .quantize_bits = false}};
  if (layout != Layout::in_place && inputs_ % kQuantizedBlock == 0) options.quantize_bits = workers_->quantize_bits;
  Held held{workers_, layout == Layout::in_place};
  for (int index = 0; index < projection_count_; ++index) {
    const Projection rows{.format = format_,
                          .data = plain_.subspan(index * matrix_bytes()),
                          .expert_stride = projection_count_ * matrix_bytes()};
    const std::string name = projection_count_ == 1 ? name_ : name_ + (index == 0 ? " (gate)" : " (up)");
    held.matrices.push_back(detail::pack_named(workers_->backend, name, rows, count_, outputs_, inputs_, options));
    held.sources.push_back(held.is_in_place ? rows : held.matrices.back().projection());
  }
  return held;
}

void Weights::unpack(std::size_t offset, std::span<std::byte> bytes) const {
  if (is_quantized()) throw unsupported("{} cannot be read back: HOSTMOE_QUANTIZE has changed it", name_);
  for (std::size_t done = 0; done < bytes.size();) {
    const std::size_t matrix = (offset + done) / matrix_bytes();
    const std::size_t skipped = (offset + done) % matrix_bytes();
    const std::size_t count = std::min(matrix_bytes() - skipped, bytes.size() - done);
    const std::vector<std::byte> rows =
        held_->matrices[matrix % projection_count_].unpack(static_cast<int>(matrix / projection_count_));
    std::copy_n(&rows[skipped], count, &bytes[done]);
    done += count;
  }
}

}  // namespace hostmoe::llama
