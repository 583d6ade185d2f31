#pragma once

#include "hostmoe/require_cxx20.hpp"

#include <cstddef>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "hostmoe/export.h"

namespace hostmoe {

/// How weights are encoded.
enum class Format {
  // These have the byte layout of the GGUF types of the same name.
  f32,
  f16,
  bf16,
  q8_0,
  q4_k,
  q6_k,
  mxfp4,
  q4_0,
  q4_1,
  q5_0,
  q5_1,
  q2_k,
  q3_k,
  q5_k,
  iq4_nl,
  iq4_xs,
  iq1_s,
  iq1_m,
  iq2_xxs,
  iq2_xs,
  iq2_s,
  iq3_xxs,
  iq3_s,
  nvfp4,

  fp8,    ///< E4M3 bytes, usually with Projection::scales. The code for NaN is refused, in mxfp8 too.
  mxfp8,  ///< 32 E4M3 bytes, then their E8M0 scale.
  int8,   ///< Signed bytes, usually with Projection::scales.
  int4,   ///< Like q4_0, but the scale is bf16.

  // These are GGUF types too.
  q1_0,
  q2_0,
  tq1_0,
  tq2_0,

  /// 64 weights of scale * (code - zero point). A block is a 16-bit scale; a byte with the zero point, plus 16 if the
  /// scale is bf16 and not f16; and then the codes in order, from the lowest bits up.
  int2,
  int3,  ///< Likewise, but of each 32 codes' 12 bytes, byte 3i + j is at place i + 4j.
};

/// Every format that this release runs.
HOSTMOE_API std::span<const Format> all_formats();

/// The enumerator's name, such as "q4_k".
HOSTMOE_API std::string_view format_name(Format format);

/// The format of that name, in either case.
HOSTMOE_API std::optional<Format> find_format(std::string_view name);

/// The bytes in a row of `columns` weights. Throws Error if that is not a whole number of the format's blocks.
HOSTMOE_API std::size_t row_bytes(Format format, int columns);

namespace detail {
class Source;
struct Store;

/// Weights that are not one array of the caller's. At most one of the two is set.
struct Origin {
  std::shared_ptr<const Source> rows{};  ///< They are still to be packed.
  std::shared_ptr<const Store> store{};  ///< Matrices have packed them, and share them.

  explicit operator bool() const { return rows || store; }
};
}  // namespace detail

/// One projection of all experts: a row-major [outputs, inputs] matrix for each.
struct Projection {
  Format format = Format::f32;
  std::span<const std::byte> data{};  ///< Needs no alignment.
  std::size_t expert_stride = 0;      ///< Bytes from one expert's matrix to the next; 0 if they lie back to back.
  std::span<const float> scales{};    ///< Optional, [count] or [count, outputs]: multiplies each expert's product.
  std::span<const float> bias{};      ///< Optional, [count, outputs]: added after that.

  /// Checkpoint and Matrices set this in place of `data`, since they hold weights in arrangements of their own.
  /// `format` then names only the kind of encoding.
  detail::Origin source{};

  /// Bytes from one row to the next; 0 if they lie back to back. With twice a row's size, gate and up can alternate.
  std::size_t row_stride = 0;
};

/// What turns an expert's first products, g of gate and u of up, into the input of down. With a limit L, u is first
/// clamped to [-L, L], except in situ.
enum class ActivationKind {
  swiglu,         ///< silu(min(g, L)) * u
  swiglu_capped,  ///< min(silu(g), L) * u
  swiglu_oai,     ///< m * sigmoid(alpha * m) * (u + 1), where m = min(g, L): gpt-oss's
  geglu,          ///< gelu(g) * u, in the tanh form. It takes no limit.
  relu2,          ///< max(u, 0)^2, for experts without a gate. It takes no limit.

  /// alpha * tanh(g / alpha) * sigmoid(g) * L * tanh(u / L), where u is not clamped. Without a limit, the last two
  /// factors are u.
  situ,

  // The rest take no limit.
  reglu,      ///< max(g, 0) * u
  geglu_erf,  ///< gelu(g) * u, in the exact form

  // These have no gate.
  silu,
  relu,
  gelu,      ///< in the tanh form
  gelu_erf,  ///< in the exact form
};

namespace detail {
/// All that is known of a kind of activation apart from its formula.
struct ActivationTraits {
  ActivationKind kind;
  std::string_view name{};
  bool gated = true;
  bool takes_limit = false;
  bool reads_alpha = false;
  float usual_limit = std::numeric_limits<float>::infinity();  ///< What a limit of 0 stands for.
};

/// In the order of the enumerators, which is that of the C constants too.
inline constexpr ActivationTraits kActivations[] = {
    {.kind = ActivationKind::swiglu, .name = "swiglu", .takes_limit = true},
    {.kind = ActivationKind::swiglu_capped, .name = "swiglu_capped", .takes_limit = true},
    {.kind = ActivationKind::swiglu_oai,
     .name = "swiglu_oai",
     .takes_limit = true,
     .reads_alpha = true,
     .usual_limit = 7},
    {.kind = ActivationKind::geglu, .name = "geglu"},
    {.kind = ActivationKind::relu2, .name = "relu2", .gated = false},
    {.kind = ActivationKind::situ, .name = "situ", .takes_limit = true, .reads_alpha = true},
    {.kind = ActivationKind::reglu, .name = "reglu"},
    {.kind = ActivationKind::geglu_erf, .name = "geglu_erf"},
    {.kind = ActivationKind::silu, .name = "silu", .gated = false},
    {.kind = ActivationKind::relu, .name = "relu", .gated = false},
    {.kind = ActivationKind::gelu, .name = "gelu", .gated = false},
    {.kind = ActivationKind::gelu_erf, .name = "gelu_erf", .gated = false}};

/// A value that is no enumerator gets the defaults here, and is refused when its layer is loaded.
constexpr ActivationTraits traits_of(ActivationKind kind) {
  const auto index = static_cast<std::size_t>(kind);
  return index < std::size(kActivations) ? kActivations[index] : ActivationTraits{kind};
}
}  // namespace detail

/// A kind of activation, with its parameters.
struct Activation {
  ActivationKind kind = ActivationKind::swiglu;
  float limit = 0;       ///< 0 means 7 for swiglu_oai, and otherwise none.
  float alpha = 1.702F;  ///< Only swiglu_oai and situ read it.

  [[nodiscard]] bool gated() const { return detail::traits_of(kind).gated; }
};

/// What picks a layer's experts. hostmoe uses it only to guess them a layer early, so no output depends on it, and it
/// need not follow the model's routing exactly. The experts with the highest scores are guessed.
struct Router {
  int count = 0;         ///< Its outputs, of which the first are the experts. 0 means that there is no router.
  Projection weights{};  ///< One matrix, [count, hidden_size], in a format other than IQ1 to IQ3. It gives the scores.

  /// Optional, [count]: a score is then the sigmoid of the product, plus this, as in DeepSeek-V3.
  std::span<const float> score_bias{};
};

/// The routed experts of one layer. Expert e maps x to down_e(activation(gate_e x, up_e x)).
struct Experts {
  int count = 0;
  int hidden_size = 0;
  int intermediate_size = 0;
  Projection gate{};  ///< [count, intermediate_size, hidden_size]; empty unless the activation is gated
  Projection up{};    ///< [count, intermediate_size, hidden_size]
  Projection down{};  ///< [count, hidden_size, intermediate_size]
  Activation activation{};
  bool router_weight_on_input = false;  ///< It multiplies an expert's input instead of its output, as in Llama 4.
  std::shared_ptr<const void> owner{};  ///< Optional: keeps the projections' arrays alive as long as this object.

  /// Optional: names them in error messages, in traces and in the files of HOSTMOE_WATCH, where a path loses its
  /// folders. "layer 3", or "MODEL, layer 3" as a Checkpoint has it, gives those files the number too.
  std::string name{};

  /// The model's router also gives ids from `count` on, such as for experts that compute nothing, which the runtime
  /// must handle. An id equal to the count then fails a call, instead of marking an unused slot.
  bool router_has_further_ids = false;

  /// The router's scale for each expert, which Gemma 4 has, is part of down's scales. Leave it out of the router
  /// weights if this is set, and keep it in if not. Checkpoint sets it, and nothing in hostmoe reads it.
  bool includes_router_scales = false;

  std::string warning{};  ///< Optional: Backend::load reports it with its own.

  /// Optional: with it, the workers read this layer's likely experts while they wait for its call.
  Router router{};
};

}  // namespace hostmoe
