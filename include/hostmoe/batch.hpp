#pragma once

#include "hostmoe/require_cxx20.hpp"

#include <cstdint>

namespace hostmoe {

/// The element type of an array in a Batch.
enum class DType { f32, bf16, f16, i32, i64 };

/// A dense row-major array that a call reads, aligned to its element type.
struct Input {
  Input() = default;
  Input(const void* elements, DType element_type) : data(elements), type(element_type) {}
  Input(const float* elements) : Input(elements, DType::f32) {}
  Input(const std::int32_t* elements) : Input(elements, DType::i32) {}
  Input(const std::int64_t* elements) : Input(elements, DType::i64) {}

  const void* data = nullptr;
  DType type = DType::f32;
};

/// A dense row-major array that a call writes, aligned to its element type.
struct Output {
  Output() = default;
  Output(void* elements, DType element_type) : data(elements), type(element_type) {}
  Output(float* elements) : Output(elements, DType::f32) {}

  void* data = nullptr;
  DType type = DType::f32;
};

/// One call of a layer: output[t] = sum over j of router_weights[t][j] * expert(expert_ids[t][j])(hidden_states[t]).
///
/// An id of -1, or equal to the expert count, marks an unused slot, whose weight is ignored. Any other id out of range
/// fails the call. After a failed call the output's contents are unspecified. The output may overlap no input, except
/// as stated.
///
/// Any number of tokens works, 0 included, and top_k is at most 1,024. A token with only unused slots gives exactly
/// zero.
struct Batch {
  std::int64_t tokens = 0;
  int top_k = 0;
  Input hidden_states{};   ///< [tokens, hidden_size]: f32, bf16 or f16
  Input expert_ids{};      ///< [tokens, top_k]: i32 or i64
  Input router_weights{};  ///< [tokens, top_k]: f32, bf16 or f16
  Output output{};         ///< [tokens, hidden_size]: f32, bf16 or f16. May be hidden_states itself, in the same type.

  /// Optional, [expert count]: slots that name an expert whose byte is not 0 add nothing. On a stream it is read like
  /// the other arrays, also in each replay of a graph.
  const std::uint8_t* skipped_experts = nullptr;

  /// The sum is added to what the output holds, in f32, and rounded once. It is not for calls on streams.
  bool adds_to_output = false;

  /// Other calls overtake this one, within about a millisecond, but leave it a tenth of the time. The output's bits are
  /// the same. It is not for calls on streams.
  ///
  /// Background calls and loads keep their order among themselves, but have none with other calls, so wait for the
  /// future before you use the output. Neither TaskQueue::wait nor an in-order task waits for them.
  bool background = false;
};

}  // namespace hostmoe
