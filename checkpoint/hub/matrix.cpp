#include "checkpoint/hub/matrix.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <bit>

#include "base/limits.hpp"
#include "hostmoe/error.hpp"
#include "kernels/scalar.hpp"

namespace hostmoe::checkpoint {
namespace {

using Shape = std::vector<std::int64_t>;

// Others may use the same names and types with another meaning. ModelOpt's older files name no method.
constexpr std::string_view kMethods[] = {"",           "auto-round", "awq",   "compressed-tensors",
                                         "fbgemm_fp8", "fp8",        "gptq",  "modelopt",
                                         "mxfp4",      "mxfp8",      "quark", "w8a8_int8"};

constexpr int kWordBits = 32;

std::int64_t divide_up(std::int64_t value, std::int64_t divisor) { return (value + divisor - 1) / divisor; }

std::size_t element_bytes(const ExpertTensor& given) { return std::max(io::dtype_bits(given.dtype()) / 8, 1); }

bool is_e8m0(const ExpertTensor& given) { return given.dtype() == "F8_E8M0" || given.dtype() == "U8"; }

void expect_type(const ExpertTensor& given, std::string_view dtype) {
  if (given.dtype() != dtype) given.fail(fmt::format("its type is {}, not {}", io::printable(given.dtype()), dtype));
}

ScaleType scale_type_of(const ExpertTensor& given) {
  if (given.dtype() == "F32") return ScaleType::f32;
  if (given.dtype() == "F16") return ScaleType::f16;
  if (given.dtype() == "BF16") return ScaleType::bf16;
  if (is_e8m0(given)) return ScaleType::e8m0;
  given.refuse(
      fmt::format("type {} is not supported here (supported: F32, F16, BF16, F8_E8M0)", io::printable(given.dtype())));
}

[[noreturn]] void refuse_shape(const ExpertTensor& given, std::string_view implied) {
  given.fail(fmt::format("its shape is [{}], but the weights imply {}", fmt::join(given.shape, ", "), implied));
}

bool is_vector(const ExpertTensor& given, std::int64_t length) {
  Shape shape = given.shape;
  std::erase(shape, 1);
  return length == 1 ? shape.empty() : shape == Shape{length};
}

// Word `index` of a series of fields that all have that value.
std::uint32_t word_of_equal_fields(std::uint32_t value, int bits, int index) {
  std::uint32_t word = 0;
  for (int bit = 0; bit < kWordBits; ++bit) word |= (value >> (index * kWordBits + bit) % bits & 1) << bit;
  return word;
}

bool all_fields_are(std::span<const std::byte> words, int bits, std::uint32_t value) {
  for (int phase = 0; phase < bits; ++phase) {
    const std::uint32_t wanted = word_of_equal_fields(value, bits, phase);
    for (std::size_t at = phase * sizeof(wanted); at < words.size(); at += bits * sizeof(wanted)) {
      if (kernels::load<std::uint32_t>(&words[at]) != wanted) return false;
    }
  }
  return true;
}

class MatrixReader {
 public:
  MatrixReader(HubTensors& tensors, Kind kind, int expert, bool transposed, const Quantization& quantization)
      : tensors_(tensors),
        kind_(kind),
        expert_(expert),
        transposed_(transposed),
        quantization_(quantization),
        codes_(codes_of(tensors, kind, expert)) {}

  StoredMatrix read() {
    const std::string& type = codes_.dtype();
    if (type == "F32" || type == "F16" || type == "BF16") {
      set_codes(kernels::block_encoding(find_format(type).value()));
    } else {
      read_quantized();
    }
    if (const auto bias = find({"bias"})) {
      if (is_e8m0(*bias)) expect_type(*bias, "F32");
      matrix_.bias = floats_of(*bias, matrix_.rows.count);
    }
    if (const kernels::FormatInfo& blocks = *matrix_.encoding.blocks; matrix_.columns % blocks.row_multiple != 0) {
      codes_.refuse(fmt::format("its rows have {} weights, and this encoding needs a multiple of {}", matrix_.columns,
                                blocks.row_multiple));
    }
    return std::move(matrix_);
  }

 private:
  std::optional<ExpertTensor> find(std::initializer_list<std::string_view> suffixes) {
    return tensors_.find(kind_, expert_, suffixes);
  }

  [[nodiscard]] std::vector<float> floats_of(const ExpertTensor& given, std::int64_t length) const {
    const ScaleType type = scale_type_of(given);
    if (!is_vector(given, length)) refuse_shape(given, fmt::format("[{}]", length));
    return kernels::read_scales(tensors_.read(given), type);
  }

  [[nodiscard]] std::vector<std::int64_t> integers_of(const ExpertTensor& given) const {
    if (given.dtype() != "I64") expect_type(given, "I32");
    if (given.shape.size() != 1) refuse_shape(given, "a list");
    const std::vector<std::byte> bytes = tensors_.read(given);
    const std::size_t size = element_bytes(given);
    std::vector<std::int64_t> values;
    for (std::size_t at = 0; at < bytes.size(); at += size)
      values.push_back(size == sizeof(std::int64_t) ? kernels::load<std::int64_t>(&bytes[at])
                                                    : kernels::load<std::int32_t>(&bytes[at]));
    return values;
  }

  void read_quantized() {
    if (std::ranges::count(kMethods, quantization_.method) == 0) {
      codes_.refuse(fmt::format("quant_method '{}' is not supported (supported:{})",
                                io::printable(quantization_.method), fmt::join(kMethods, " ")));
    }
    const std::string& type = codes_.dtype();
    if (type != "I32" && !kernels::may_hold_codes(type)) {
      codes_.refuse(fmt::format("type {} is not supported", io::printable(type)));
    }
    const ExpertTensor scales = tensors_.require(
        kind_, expert_,
        {"weight_scale", "weight_scale_inv", "scale_inv", "scales", "scale", "weight.scale", "qscale_weight"});
    // These serve runtimes that round activations with a fixed scale.
    for (const std::string_view suffix : {"input_scale", "input_zero_point", "input_global_scale", "activation_scale",
                                          "weight.input_amax", "qscale_act"})
      find({suffix});
    find({"weight.original_shape"});  // Inkling's says again what the codes' own shape does.

    if (type == "I32") {
      check_integer_settings();
      codes_.tensor->name.ends_with("qweight") ? read_qweight(scales) : read_compressed_integers(scales);
    } else if (type == "F8_E4M3") {
      read_fp8(scales);
    } else if (!read_fixed_groups(scales)) {
      read_int8(scales);
    }
  }

  // Returns false unless the tensors are in a format that fixes the size of its groups, such as MXFP4.
  bool read_fixed_groups(const ExpertTensor& scales) {
    const ScaleType type = scales.dtype() == "F8_E4M3" ? ScaleType::e4m3 : scale_type_of(scales);
    const std::size_t groups = std::max<std::size_t>(scales.bytes.size() / scale_bytes(type), 1);
    const auto scheme = kernels::fixed_scheme(codes_.dtype(), type, codes_.bytes.size() / groups);
    if (scheme) read_as(*scheme, scales);
    return scheme.has_value();
  }

  void read_as(const kernels::Scheme& scheme, const ExpertTensor& scales) {
    set_codes({scheme});
    choose_encoding();
    if (matrix_.encoding.recipe.format == Format::mxfp4 && quantization_.has_other_nibbles)
      codes_.refuse("it looks like MXFP4, but the config names another type too");
    set_scales(scales);
    if (!matrix_.encoding.recipe.has_matrix_scale) return;
    const ExpertTensor whole =
        tensors_.require(kind_, expert_, {"weight_scale_2", "weight_global_scale", "weight.scale2"});
    matrix_.product_scales = floats_of(whole, 1);
    // ModelOpt multiplies by it; compressed-tensors divides.
    if (whole.tensor->name.ends_with("global_scale")) matrix_.product_scales[0] = 1 / matrix_.product_scales[0];
  }

  // Call this once all that the tensors say has been noted in the encoding.
  void choose_encoding() { matrix_.encoding = kernels::plane_encoding(matrix_.encoding, matrix_.columns); }

  // Other encodings do not use them, and may give them another type: AutoRound's FP8 has its block as the group_size.
  void check_integer_settings() const {
    if (!quantization_.malformed.empty()) throw Error(ErrorKind::bad_file, quantization_.malformed);
  }

  // [rows, columns] in elements, which the tensor may hold transposed.
  [[nodiscard]] kernels::Plane plane_of(const ExpertTensor& given, std::int64_t rows, std::int64_t columns,
                                        bool transposed) const {
    const Shape wanted = transposed ? Shape{columns, rows} : Shape{rows, columns};
    if (given.shape != wanted) refuse_shape(given, fmt::format("[{}]", fmt::join(wanted, ", ")));
    const std::size_t size = element_bytes(given);
    return transposed ? kernels::Plane{given.bytes, size, size * rows}
                      : kernels::Plane{given.bytes, size * columns, size};
  }

  void set_codes(const kernels::Encoding& encoding) {
    Shape& shape = codes_.shape;
    if (shape.size() == 3 && codes_.tensor->name.ends_with("blocks")) shape = {shape[0], shape[1] * shape[2]};
    if (shape.size() != 2 || (codes_.dtype() == "F4" && shape[1] % 2 != 0))
      codes_.fail(fmt::format("shape [{}] is not a matrix", fmt::join(codes_.tensor->entry.shape, ", ")));
    if (codes_.dtype() == "F4") shape[1] /= 2;
    const std::int64_t elements = shape[transposed_ ? 0 : 1];
    const std::int64_t columns = elements * 8 * element_bytes(codes_) / encoding.bits;
    if (columns > kMaxLayerWidth)
      codes_.refuse(fmt::format("its rows are beyond the limit of {} weights", kMaxLayerWidth));
    matrix_.encoding = encoding;
    matrix_.rows.count = static_cast<int>(shape[transposed_ ? 1 : 0]);
    matrix_.columns = static_cast<int>(columns);
    matrix_.element_bytes = static_cast<int>(element_bytes(codes_));
    matrix_.codes = plane_of(codes_, matrix_.rows.count, elements, transposed_);
  }

  void set_scales(const ExpertTensor& scales) {
    matrix_.scales =
        plane_of(scales, divide_up(matrix_.rows.count, matrix_.encoding.group_rows), matrix_.groups(), transposed_);
  }

  void set_scales(const ExpertTensor& scales, int group_rows, int group_columns) {
    matrix_.encoding.scale_type = scale_type_of(scales);
    matrix_.encoding.group_rows = group_rows;
    matrix_.encoding.group_columns = group_columns;
    set_scales(scales);
  }

  // One scale for the matrix, or one for each row.
  bool set_product_scales(const ExpertTensor& scales) {
    const bool along_rows = scales.shape.size() < 2 || scales.shape[transposed_ ? 0 : 1] == 1 ||
                            quantization_.method == "fbgemm_fp8";  // which transposes down, but not its scales
    const std::int64_t length = is_vector(scales, 1) ? 1 : matrix_.rows.count;
    if (!along_rows || !is_vector(scales, length)) return false;
    matrix_.product_scales = floats_of(scales, length);
    return true;
  }

  // Older writers keep the zeros of a symmetric encoding.
  void check_no_zero_point() {
    const auto zero_points = find({"weight_zero_point"});
    if (zero_points &&
        std::ranges::any_of(tensors_.read(*zero_points), [](std::byte byte) { return byte != std::byte{}; })) {
      zero_points->refuse("zero points are supported only for integers that are packed in words");
    }
  }

  void read_fp8(ExpertTensor scales) {
    if (quantization_.divides_by_scales)
      scales.refuse("weight_scale_semantics in the config says to divide by it, which is not supported");
    set_codes(kernels::block_encoding(Format::fp8));
    check_no_zero_point();
    if (set_product_scales(scales)) return;
    if (Shape& shape = scales.shape; shape.size() == 4 && shape[1] == 1 && shape[3] == 1)
      shape = {shape[0], shape[2]};  // ModelOpt's
    if (scales.shape.size() == 2 && scales.shape[transposed_ ? 1 : 0] == matrix_.rows.count &&
        read_fixed_groups(scales))
      return;
    const auto [rows, columns] = quantization_.block;
    set_scales(scales, rows, columns);
    // A panel's rows must share their scale, also as every second row or the second half of a merged matrix.
    const int unit = kernels::kPanelRows * (kind_ == Kind::gate_up ? 2 : 1);
    if (rows % unit != 0 || columns % kernels::kSliceColumns != 0 ||
        (kind_ == Kind::gate_up && matrix_.rows.count % unit != 0)) {
      scales.refuse(fmt::format("blocks of {} x {} in {} rows are not supported: they must be multiples of {} x {}",
                                rows, columns, matrix_.rows.count, unit, kernels::kSliceColumns));
    }
    choose_encoding();
  }

  void read_int8(const ExpertTensor& scales) {
    if (codes_.dtype() != "I8") {
      codes_.refuse(
          "its bytes have float scales, so they are probably 4-bit integers, which are read only as "
          "compressed-tensors, GPTQ and AWQ pack them: in I32");
    }
    set_codes(kernels::block_encoding(Format::int8));
    check_no_zero_point();
    if (set_product_scales(scales)) return;
    // compressed-tensors gives each weight a byte even if it has fewer bits. Others put two into one.
    if (quantization_.method != "compressed-tensors")
      refuse_shape(scales, fmt::format("[{}, 1] or a single number", matrix_.rows.count));
    check_integer_settings();
    set_groups(scales, find({"weight_g_idx"}));
    matrix_.encoding.code_type = kernels::CodeType::integer;
    matrix_.encoding.is_signed = true;
    choose_encoding();
  }

  // The config's group size counts if it fits, since the last group may be short.
  void set_groups(const ExpertTensor& scales, std::optional<ExpertTensor> order) {
    if (scales.shape.size() != 2 || is_e8m0(scales)) scales.fail("it is not a matrix of floats");
    const std::int64_t groups = scales.shape[transposed_ ? 0 : 1];
    std::int64_t size = quantization_.group_size;
    if (size == 0 || divide_up(matrix_.columns, size) != groups) size = divide_up(matrix_.columns, groups);
    if (size % kernels::kSliceColumns != 0 || (size != quantization_.group_size && size * groups != matrix_.columns)) {
      refuse_shape(scales, fmt::format("{} rows, each in groups of a multiple of {} of its {} columns",
                                       matrix_.rows.count, kernels::kSliceColumns, matrix_.columns));
    }
    // Two groups of 96 columns look the same as one of 128 and a short one, which is the likelier.
    if (size != quantization_.group_size && groups > 1 && !order && !std::has_single_bit(std::uint64_t(size)))
      scales.refuse("its groups are not of the config's group_size, and their own size is in doubt");
    set_scales(scales, 1, static_cast<int>(size));
    if (order) check_groups_in_order(*order, size);
  }

  // compressed-tensors writes -1 throughout for no order.
  void check_groups_in_order(const ExpertTensor& order, std::int64_t size) const {
    const auto refuse = [&] { order.refuse(kActivationOrderRefusal); };
    if (order.file->is_cut && quantization_.says_activation_order) refuse();
    if (order.file->is_cut) return;
    const std::vector<std::int64_t> groups = integers_of(order);
    if (std::ssize(groups) != matrix_.columns) refuse_shape(order, fmt::format("[{}]", matrix_.columns));
    if (std::ranges::count(groups, -1) == matrix_.columns) return;
    for (std::int64_t column = 0, group = 0; column < matrix_.columns; ++group) {
      for (; column < std::min<std::int64_t>((group + 1) * size, matrix_.columns); ++column) {
        if (groups[column] != group) refuse();
      }
    }
  }

  void set_zero_points(const ExpertTensor& zero_points) {
    expect_type(zero_points, "I32");
    matrix_.zero_points =
        plane_of(zero_points, divide_up(std::int64_t{matrix_.rows.count} * matrix_.encoding.bits, kWordBits),
                 matrix_.groups(), transposed_);
    matrix_.encoding.has_zero_points = true;
  }

  void set_integer_codes(std::int64_t bits) {
    const auto refuse = [&] {
      codes_.refuse("its codes do not have 2 to 8 bits, or do not fill their words; nothing else is supported");
    };
    if (bits < 2 || bits > 8) refuse();
    set_codes({{kernels::CodeType::integer, static_cast<int>(bits)}});
    if (matrix_.columns * bits % kWordBits != 0) refuse();
  }

  // Returns 0 unless so many codes fill so many words.
  static std::int64_t bits_of(std::int64_t codes, std::int64_t words) {
    return codes > 0 && words * kWordBits % codes == 0 ? words * kWordBits / codes : 0;
  }

  void read_compressed_integers(const ExpertTensor& scales) {
    if (transposed_ || !codes_.tensor->name.ends_with("weight_packed"))
      codes_.refuse("I32 is supported only as weight_packed and qweight");
    // Older releases left the rest of a word empty where the codes did not fill it, which only the shape gives away.
    const bool fill_words = quantization_.bits == 0 || kWordBits % quantization_.bits == 0;
    const auto shape = fill_words ? find({"weight_shape"}) : tensors_.require(kind_, expert_, {"weight_shape"});
    const std::vector<std::int64_t> sizes = shape ? integers_of(*shape) : Shape();
    set_integer_codes(!shape || shape->file->is_cut           ? quantization_.bits
                      : sizes.empty() || codes_.shape.empty() ? 0
                                                              : bits_of(sizes.back(), codes_.shape.back()));
    if (!fill_words && matrix_.encoding.bits != quantization_.bits && !quantization_.varies_by_layer)
      codes_.refuse(
          fmt::format("its shape implies {} bits, but the config says {}", matrix_.encoding.bits, quantization_.bits));
    set_groups(scales, find({"weight_g_idx"}));
    const auto zero_points = quantization_.is_symmetric == false
                                 ? tensors_.require(kind_, expert_, {"weight_zero_point"})
                                 : find({"weight_zero_point"});
    if (zero_points) set_zero_points(*zero_points);
    choose_encoding();
  }

  // The zero points have a word for every few rows, which shows the bits of this very matrix.
  void read_qweight(const ExpertTensor& scales) {
    const std::string& format = quantization_.gptq_format;
    if (format != "gptq" && format != "gptq_v2" && format != "awq") {
      codes_.refuse(
          fmt::format("the config must say quant_method gptq, with the checkpoint_format gptq or gptq_v2, or awq with "
                      "the version gemm, or auto-round with one of those{}",
                      format.empty() ? "" : fmt::format(", not '{}'", io::printable(format))));
    }
    transposed_ = true;
    const ExpertTensor zero_points = tensors_.require(kind_, expert_, {"qzeros"});
    if (scales.shape.size() != 2) scales.fail("it is not a matrix of floats");
    if (zero_points.shape.size() != 2) refuse_shape(zero_points, "a matrix");
    const std::int64_t bits = bits_of(scales.shape[1], zero_points.shape[1]);
    if (bits != quantization_.bits && bits != 0 && !quantization_.varies_by_layer)
      zero_points.refuse(
          fmt::format("its shape implies {} bits, but the config {}", bits,
                      quantization_.bits == 0 ? "names none" : fmt::format("says {}", quantization_.bits)));
    if (format == "awq") {
      set_awq_codes(bits);
    } else {
      set_integer_codes(bits != 0 ? bits : quantization_.bits);
      if (matrix_.encoding.bits > 4 && matrix_.encoding.bits < 8 && quantization_.method != "auto-round")
        codes_.refuse("GPTQModel splits codes of 5 to 7 bits into planes, which is not supported");
    }
    set_groups(scales, find({"g_idx"}));
    set_zero_points(zero_points);
    if (format != "awq") interpret_gptq_zero_points(zero_points, format == "gptq");
    choose_encoding();
  }

  // [columns, rows / 8]
  void set_awq_codes(std::int64_t bits) {
    if (bits != 4) codes_.refuse("AWQ is supported only with 4 bits");
    if (codes_.shape.size() != 2 || codes_.shape[1] > kMaxLayerWidth / 8) refuse_shape(codes_, "[inputs, outputs / 8]");
    matrix_.encoding = {{.code_type = kernels::CodeType::integer, .bits = 4, .is_awq = true}};
    matrix_.rows.count = static_cast<int>(codes_.shape[1]) * kernels::kAwqRows;
    matrix_.columns = static_cast<int>(codes_.shape[0]);
    matrix_.element_bytes = kWordBits / 8;
    matrix_.codes = plane_of(codes_, codes_.shape[1], matrix_.columns, true);
  }

  // The first format stores each zero point less one, subtracted from whole words. Writers mix the two up for symmetric
  // weights, and runtimes never notice, since they then take the middle code without looking.
  void interpret_gptq_zero_points(const ExpertTensor& zero_points, bool is_less_one) {
    const int bits = matrix_.encoding.bits;
    const std::uint32_t ones = word_of_equal_fields(1, bits, 0);
    const std::uint32_t middle = 1U << (bits - 1);
    const bool is_absent = zero_points.file->is_cut;  // They are then taken to be what the config says.
    const std::vector<std::byte> words = is_absent ? std::vector<std::byte>() : tensors_.read(zero_points);
    matrix_.zero_point_addend = is_less_one ? ones : 0;
    const auto config_says = [&](bool is_symmetric) {
      return !quantization_.varies_by_layer && quantization_.is_symmetric == is_symmetric;
    };
    const bool are_middles = is_absent || all_fields_are(words, bits, is_less_one ? middle - 1 : middle);
    const bool are_other_formats_middles =
        !are_middles && all_fields_are(words, bits, is_less_one ? middle : middle - 1);
    if (are_other_formats_middles && config_says(false)) {
      zero_points.refuse(
          "they are those of symmetric weights in the other checkpoint_format, but the config says sym is false");
    }
    if (config_says(true) && !are_middles && !are_other_formats_middles)
      zero_points.refuse("they are not those of symmetric weights, but the config says sym is true");
    if (are_other_formats_middles) matrix_.zero_point_addend = is_less_one ? 0 : ones;
    // Without them, the weights may take a smaller form. That must not depend on one expert's values.
    if (quantization_.is_symmetric == true && (are_middles || are_other_formats_middles)) {
      matrix_.zero_points = {};
      matrix_.encoding.has_zero_points = false;
    }
  }

  HubTensors& tensors_;
  Kind kind_;
  int expert_;
  bool transposed_;
  const Quantization& quantization_;
  ExpertTensor codes_;
  StoredMatrix matrix_;
};

}  // namespace

ExpertTensor codes_of(HubTensors& tensors, Kind kind, int expert) {
  return tensors.require(kind, expert, {"weight", "weight_packed", "qweight", "blocks"});
}

StoredMatrix read_matrix(HubTensors& tensors, Kind kind, int expert, bool transposed,
                         const Quantization& quantization) {
  return MatrixReader(tensors, kind, expert, transposed, quantization).read();
}

}  // namespace hostmoe::checkpoint
