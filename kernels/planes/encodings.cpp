#include "kernels/planes/encodings.hpp"

#include <algorithm>
#include <utility>

#include "base/errors.hpp"
#include "kernels/formats/list.hpp"
#include "kernels/planes/pack_scales.hpp"

namespace hostmoe::kernels {
namespace {

constexpr unsigned only(ScaleType type) { return 1U << static_cast<int>(type); }
constexpr unsigned k16BitScales = only(ScaleType::f16) | only(ScaleType::bf16);
constexpr unsigned kFloatScales = k16BitScales | only(ScaleType::f32);

// A recipe, with the code that the compiler has made of it.
struct CompiledRecipe : Recipe {
  int format_index;
  Recoding recoding;
  ScalesPacker pack_scales;
};

template <class F>
constexpr Recipe with_offsets_of(Recipe recipe) {
  if constexpr (requires { F::kCodesAt; }) recipe.codes_at = F::kCodesAt;
  if constexpr (requires { F::kScaleAt; }) recipe.scale_at = F::kScaleAt;
  if constexpr (requires { F::kZeroPointAt; }) recipe.zero_point_at = F::kZeroPointAt;
  return recipe;
}

// Holds the schemes that `Rule` takes in the blocks of the format `F`.
template <class F, Recipe Rule>
constexpr CompiledRecipe held_as(ScalesPacker scales_packer = pack_scales_of<F, with_offsets_of<F>(Rule)>) {
  CompiledRecipe compiled{with_offsets_of<F>(Rule), kFormatIndex<F>, Recoding::none, scales_packer};
  if constexpr (LooseFormat<F>) compiled.recoding = F::kRecoding;
  return compiled;
}

// Of the recipes that take the same scheme, the one with the smallest blocks comes first.
// clang-format off
constexpr CompiledRecipe kRecipes[] = {
  held_as<Mxfp4Format, Recipe{.format = Format::mxfp4, .code_type = CodeType::e2m1, .bits = 4,
                              .scale_types = only(ScaleType::e8m0), .group_columns = 32}>(),
  held_as<Nvfp4Format, Recipe{.format = Format::nvfp4, .code_type = CodeType::e2m1, .bits = 4,
                              .scale_types = only(ScaleType::e4m3), .group_columns = 16,
                              .has_matrix_scale = true}>(pack_nvfp4_scales),
  held_as<Mxfp8Format, Recipe{.format = Format::mxfp8, .code_type = CodeType::e4m3, .bits = 8,
                              .scale_types = only(ScaleType::e8m0), .group_columns = 32}>(),
  held_as<Fp8BlockFormat, Recipe{.format = Format::fp8, .code_type = CodeType::e4m3, .bits = 8,
                                 .scale_types = kFloatScales | only(ScaleType::e8m0), .holds_floats = true}>(),
  held_as<Int2Format, Recipe{.format = Format::int2, .bits = 2, .scale_types = k16BitScales}>(),
  held_as<Int3Format, Recipe{.format = Format::int3, .bits = 3, .scale_types = k16BitScales}>(),
  held_as<Int4By128Format, Recipe{.format = Format::int4, .bits = 4, .scale_types = k16BitScales}>(),
  held_as<Int4Format, Recipe{.format = Format::int4, .bits = 4, .scale_types = only(ScaleType::bf16)}>(),
  held_as<Q40Format, Recipe{.format = Format::int4, .bits = 4, .scale_types = only(ScaleType::f16)}>(),
  held_as<Int4AnyFormat, Recipe{.format = Format::int4, .bits = 4, .fewest_bits = 2, .scale_types = kFloatScales,
                                .holds_floats = true}>(),
  held_as<Q80Format, Recipe{.format = Format::int8, .bits = 8, .scale_types = only(ScaleType::f16)}>(),
  held_as<Int8AnyFormat, Recipe{.format = Format::int8, .bits = 8, .fewest_bits = 5, .scale_types = kFloatScales,
                                .holds_floats = true}>(),
};
// clang-format on

// The safetensors types in which each type of code comes. Integers in I32 words are not here, because only the config
// tells how those are filled.
constexpr std::pair<std::string_view, CodeType> kTensorTypes[] = {{"F4", CodeType::e2m1},
                                                                  {"U8", CodeType::e2m1},
                                                                  {"I8", CodeType::e2m1},
                                                                  {"F8_E4M3", CodeType::e4m3},
                                                                  {"I8", CodeType::integer}};

// A panel's rows can share a scale only in a block format that keeps it once for all of them.
bool takes(const CompiledRecipe& recipe, const Scheme& scheme) {
  return recipe.code_type == scheme.code_type && recipe.fewest_bits <= scheme.bits && scheme.bits <= recipe.bits &&
         (recipe.scale_types & only(scheme.scale_type)) != 0 &&
         (recipe.zero_point_at >= 0 || !scheme.has_zero_points) &&
         (recipe.group_columns == 0 || recipe.group_columns == scheme.group_columns) &&
         (scheme.group_rows == 1 || format_infos()[recipe.format_index].panel_wide_bytes() > 0);
}

Encoding follow(const CompiledRecipe& recipe, const Scheme& scheme) {
  Encoding encoding{scheme, recipe, &format_infos()[recipe.format_index], Recoding::none, recipe.pack_scales};
  if (scheme.bits != recipe.bits || scheme.bits == 3) {
    encoding.pack_codes = dense_codes_packer(scheme.bits, recipe.bits);
  } else if (scheme.code_type == CodeType::integer && scheme.bits == 8 && !scheme.is_signed) {
    encoding.recoding = Recoding::unsigned_bytes;
  } else {
    encoding.recoding = scheme.is_awq ? Recoding::awq : recipe.recoding;
  }
  return encoding;
}

}  // namespace

Encoding block_encoding(Format format) {
  const FormatInfo& blocks = format_info(format);
  const bool is_fp8 = format == Format::fp8 || format == Format::mxfp8;
  return {
      {.code_type = is_fp8 ? CodeType::e4m3 : CodeType::other, .bits = 8 * blocks.block_bytes / blocks.block_columns},
      {.format = format},
      &blocks};
}

Encoding ordered_mxfp4_encoding() {
  Encoding encoding = block_encoding(Format::mxfp4);
  encoding.pack_codes = pack_ordered_mxfp4;
  return encoding;
}

Encoding plane_encoding(const Scheme& scheme, int columns) {
  const CompiledRecipe* chosen = nullptr;
  for (const CompiledRecipe& recipe : kRecipes) {
    if (!takes(recipe, scheme)) continue;
    chosen = &recipe;
    const int block = format_infos()[recipe.format_index].block_columns;
    if (columns % block == 0 && (recipe.group_columns != 0 || scheme.group_columns % block == 0)) break;
  }
  if (chosen == nullptr) throw unsupported("no format holds such codes with such scales");
  return follow(*chosen, scheme);
}

bool may_hold_codes(std::string_view tensor_type) {
  return std::ranges::any_of(kTensorTypes, [&](const auto& entry) { return entry.first == tensor_type; });
}

// If the types fit a recipe but the sizes do not, that recipe is returned all the same, so that the reader can say
// which shape it expected.
std::optional<Scheme> fixed_scheme(std::string_view tensor_type, ScaleType scale_type, std::size_t bytes_in_group) {
  std::optional<Scheme> of_other_size;
  if (scale_bytes(scale_type) > 1) return std::nullopt;
  for (const CompiledRecipe& recipe : kRecipes) {
    const Scheme scheme{.code_type = recipe.code_type,
                        .bits = recipe.bits,
                        .is_signed = recipe.code_type == CodeType::integer,
                        .scale_type = scale_type,
                        .group_columns = recipe.group_columns};
    if (recipe.group_columns == 0 || !takes(recipe, scheme)) continue;
    if (std::ranges::count(kTensorTypes, std::pair(tensor_type, recipe.code_type)) == 0) continue;
    if (std::cmp_equal(bytes_in_group, recipe.group_columns * recipe.bits / 8)) return scheme;
    if (!of_other_size) of_other_size = scheme;
  }
  return of_other_size;
}

}  // namespace hostmoe::kernels
