#include "tests/checkpoint/fuzz/readers.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cstdlib>
#include <sstream>

#include "checkpoint/gguf/gguf_model.hpp"
#include "checkpoint/hub/hub_model.hpp"
#include "sources/source.hpp"
#include "tests/support/gguf_builder.hpp"
#include "tests/support/usable_tables.hpp"

namespace hostmoe::test {
namespace {

using namespace checkpoint;

// Of exactly that size, so that AddressSanitizer sees a read past its end.
ModelFile file_with(std::string_view bytes) {
  const auto view = std::as_bytes(std::span(bytes));
  return {"part", [copy = std::make_shared<std::vector<std::byte>>(view.begin(), view.end())] {
            return io::Mapping{*copy, nullptr};
          }};
}

void read_rows(const Projection& projection, int experts, int rows, int columns) {
  const sources::Source& source = *projection.source.rows;
  const std::size_t all_rows = static_cast<std::size_t>(experts) * rows;
  const auto fits = [&](std::size_t size) { return size == 0 || size == all_rows; };
  if (source.experts != experts || source.rows != rows || source.columns != columns || !fits(projection.bias.size()) ||
      !(fits(projection.scales.size()) || std::ssize(projection.scales) == experts)) {
    std::abort();
  }
  std::vector<std::byte> panels((rows + kernels::kPanelRows - 1) / kernels::kPanelRows * source.panel_bytes);
  static const kernels::KernelTable& table = *kernels::usable_tables().back();
  std::vector<std::byte> loaded(panels.size());
  sources::LoadBuffers buffers;
  for (int expert = 0; expert < experts; ++expert) {
    source.pack(table, {expert, 0, rows}, panels.data(), panels.data());
    for (int first = 0; first < rows; first += sources::kLoadRows) {
      source.load(table, {expert, first, std::min(sources::kLoadRows, rows - first)},
                  &loaded[first / kernels::kPanelRows * source.panel_bytes], buffers);
    }
    if (loaded != panels) std::abort();
  }
}

bool read_layers(const Model& model) {
  bool any = false;
  LiveLayers live_layers;
  (void)model.top_k();
  for (const int layer : model.layers()) {
    for (const std::optional<Activation>& activation : {std::optional<Activation>(), std::optional(Activation{})}) {
      try {
        const Experts experts = describe_experts(model, layer, activation, live_layers);
        if (experts.activation.gated())
          read_rows(experts.gate, experts.count, experts.intermediate_size, experts.hidden_size);
        read_rows(experts.up, experts.count, experts.intermediate_size, experts.hidden_size);
        read_rows(experts.down, experts.count, experts.hidden_size, experts.intermediate_size);
        any = !TensorIndex().copy_tensors(model, layer, experts.count - 1).empty();
        break;
      } catch (const Error&) {
        continue;
      }
    }
  }
  return any;
}

// A safetensors file with the one tensor that the line describes, all zeros.
std::string file_of(const std::string& line) {
  constexpr std::uint64_t kMostBits = 1 << 20;
  std::istringstream words(line);
  std::string name;
  std::string dtype;
  words >> name >> dtype;
  std::vector<std::uint16_t> shape;
  std::uint64_t bits = io::dtype_bits(dtype);
  for (std::uint16_t size = 0; words >> size; bits = std::min(bits * size, kMostBits)) shape.push_back(size);
  const std::string header = fmt::format(R"({{"{}":{{"dtype":"{}","shape":[{}],"data_offsets":[0,{}]}}}})", name, dtype,
                                         fmt::join(shape, ","), bits / 8);
  const std::uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header + std::string(bits / 8, '\0');
}

// The same tensors for gate, up and down of one expert.
std::string square_expert(std::string_view quantization, std::initializer_list<std::string_view> tensors) {
  std::string sample = fmt::format(R"({{"model_type":"mixtral","quantization_config":{{{}}}}})", quantization) + '\0';
  for (const char* projection : {"w1", "w2", "w3"}) {
    for (const std::string_view tensor : tensors)
      sample += fmt::format("\nlayers.0.experts.0.{}.{}", projection, tensor);
  }
  return sample;
}

std::string stacked(std::string_view config, std::initializer_list<std::string_view> tensors) {
  return std::string(config) + '\0' +
         fmt::format("\nmodel.layers.1.mlp.experts.{}",
                     fmt::join(tensors.begin(), tensors.end(), "\nmodel.layers.1.mlp.experts."));
}

}  // namespace

bool read_gguf(std::string_view file) try {
  const ModelFile part = file_with(file);
  return read_layers(*gguf_model({{part}, parse_gguf(part.map())}));
} catch (const Error&) {
  return false;
}

bool read_safetensors(std::string_view input) try {
  const std::size_t end = std::min(input.find('\0'), input.size());
  HubFiles files;
  const std::string_view settings = input.substr(0, end);
  const ModelFile text = file_with(settings);
  const auto has = [&](std::string_view key) { return settings.find(key) != std::string_view::npos; };
  files.config = has("\"dim\"") ? parse_mistral_params(text.map().bytes) : parse_hub_config(text.map().bytes);
  input.remove_prefix(std::min(end + 1, input.size()));
  if (input.starts_with('\n')) {
    std::istringstream lines{std::string(input.substr(1))};
    for (std::string line; std::getline(lines, line);) files.add(file_with(file_of(line)));
  } else if (has("weight_map")) {
    const ShardIndex index(text.map().bytes);
    for (const auto& shard : index.shards()) files.add(file_with(input), shard.first, &index);
  } else {
    files.add(file_with(input));
  }
  return read_layers(*hub_model(std::move(files)));
} catch (const Error&) {
  return false;
}

std::vector<std::string> gguf_samples() {
  const std::vector<std::byte> zeros(4096);
  const auto tensor = [&](const std::vector<std::uint64_t>& shape, std::uint32_t type, std::size_t bytes) {
    return GgufBuilder::Tensor{shape, type, std::span(zeros).first(bytes)};
  };
  std::array<GgufBuilder, 5> builders;
  for (const std::string kind : {"gate", "up", "down"}) {
    builders[0].tensors["blk.2.ffn_" + kind + "_exps.weight"] = tensor({32, 32, 2}, 39, 1088);
    for (const char* expert : {".0", ".1"})
      builders[1].tensors["blk.0.ffn_" + kind + expert + ".weight"] = tensor({2, 2}, 0, 16);
  }
  builders[2].strings["general.architecture"] = "deepseek4";
  builders[2].numbers["deepseek4.swiglu_clamp_exp"] = 10;
  builders[2].tensors = {{"blk.1.ffn_gate_up_exps.weight", tensor({3, 4, 2}, 1, 48)},
                         {"blk.1.ffn_gate_up_exps.bias", tensor({4, 2}, 0, 32)},
                         {"blk.1.ffn_gate_inp.per_expert_scale", tensor({2}, 0, 8)},
                         {"blk.1.ffn_gate_inp.weight", tensor({3, 3}, 0, 36)},
                         {"blk.1.ffn_down_exps.scale", tensor({2}, 0, 8)},
                         {"blk.1.ffn_down_exps.weight", tensor({2, 3, 2}, 30, 24)}};
  builders[3].strings["general.architecture"] = "gptoss";
  builders[3].tensors = {{"blk.0.ffn_gate_up_exps.weight", tensor({32, 64, 2}, 4, 2176)},
                         {"blk.0.ffn_gate_up_exps.bias", tensor({64, 2}, 30, 256)},
                         {"blk.0.ffn_down_exps.weight", tensor({32, 32, 2}, 4, 1088)}};
  builders[4].strings["general.architecture"] = "nemotron_h_omni";
  builders[4].tensors = {{"blk.0.ffn_up_exps.weight", tensor({64, 5, 2}, 42, 180)},
                         {"blk.0.ffn_down_exps.weight", tensor({5, 64, 2}, 43, 640)}};
  std::vector<std::string> samples;
  for (const GgufBuilder& builder : builders) {
    std::ostringstream out;
    builder.write(out);
    samples.push_back(out.str());
  }
  return samples;
}

std::vector<std::string> safetensors_samples() {
  const std::string header =
      R"({"__metadata__":{"a":"b"},"layers.0.experts.up_proj":{"dtype":"F16","shape":[2,3,1],"data_offsets":[0,12]},)"
      R"("layers.0.experts.down_proj":{"dtype":"BF16","shape":[2,1,3],"data_offsets":[12,24]}})";
  const std::uint64_t length = header.size();
  const std::string file =
      '\0' + std::string(reinterpret_cast<const char*>(&length), sizeof length) + header + std::string(24, '\0');
  return {
      R"({"model_type":"nemotron_h","mlp_hidden_act":"relu2","limit":[0,Infinity]})" + file,
      R"({"architectures":["NemotronHForCausalLM"],"weight_map":{"layers.0.experts.up_proj":"a","layers.0.experts.down_proj":"b"}})" +
          file,
      stacked(R"({"dim":5,"activation":"silu","moe":{"num_experts":1},"quantization":{"qformat_weight":"fp8_e4m3"}})",
              {"0.w1.weight F8_E4M3 3 5", "0.w1.qscale_weight F32", "0.w3.weight BF16 3 5", "0.w2.weight F16 5 3"}),
      stacked(R"({"model_type":"inkling_mm_model","inference_moe_w13_interleaved":true})",
              {"w13_weight U8 2 128 32", "w13_weight.scale F8_E4M3 2 128 4", "w13_weight.scale2 F32 2",
               "w13_weight.original_shape I64 3", "w13_weight.input_amax BF16 1", "w2_weight BF16 2 64 64"}),
      square_expert(R"("quant_method":"auto-round","packing_format":"auto_round","bits":2,"group_size":64)",
                    {"qweight I32 8 128", "scales F16 2 128", "qzeros I32 2 8"}),
      square_expert(R"("quant_method":"gptq","bits":3,"group_size":64)",
                    {"qweight I32 12 128", "scales F16 2 128", "qzeros I32 2 12"}),
      square_expert(R"("quant_method":"auto-round","bits":3,"group_size":32,"extra_config":{"a":{}})",
                    {"qweight I32 3 32", "scales F32 1 32", "qzeros I32 1 3"}),
      square_expert(R"("quant_method":"auto-round","bits":5,"group_size":32)",
                    {"qweight I32 10 64", "scales BF16 2 64", "qzeros I32 2 10"}),
      square_expert(R"("config_groups":{"a":{"weights":{"num_bits":2,"group_size":32}}})",
                    {"weight_packed I32 64 4", "weight_scale BF16 64 2", "weight_zero_point I32 4 2"}),
      square_expert(
          R"("quant_method":"compressed-tensors","config_groups":{"a":{"weights":{"num_bits":4,"group_size":32}}})",
          {"weight I8 64 64", "weight_scale BF16 64 2"}),
      square_expert(R"("quant_method":"modelopt_mixed","config_groups":{"a":{"weights":{"block_structure":"32x32"}}})",
                    {"weight F8_E4M3 64 64", "weight_scale F32 2 2"}),
      square_expert(R"("quant_method":"fp8","weight_block_size":[32,32])",
                    {"weight F8_E4M3 64 64", "weight_scale_inv F32 2 2"}),
      square_expert("", {"weight F8_E4M3 32 32", "weight_scale U8 32 1", "input_scale F32"}),
      square_expert("", {"weight F8_E4M3 64 64", "weight_scale U8 64 2"}),
      square_expert("", {"weight I8 5 5", "weight_scale BF16 5 1", "weight_zero_point I8 5 1", "bias F16 5"}),
      square_expert("", {"weight F4 32 32", "scale F8_E8M0 32 1"}),
      square_expert("", {"weight U8 64 32", "weight_scale F8_E4M3 64 4", "weight_scale_2 F32"}),
      square_expert(R"("config_groups":{"a":{"weights":{"num_bits":4,"group_size":32}}})",
                    {"weight_packed I32 64 8", "weight_scale BF16 64 2", "weight_zero_point I32 8 2"}),
      square_expert(R"("quant_method":"gptq","bits":4,"group_size":128)",
                    {"qweight I32 16 128", "scales F16 1 128", "qzeros I32 1 16", "g_idx I32 128"}),
      square_expert(R"("quant_method":"gptq","bits":4,"group_size":32,"dynamic":{"a":{"bits":8}})",
                    {"qweight I32 16 64", "scales F16 2 64", "qzeros I32 2 16"}),
      square_expert(R"("quant_method":"awq","bits":4,"group_size":32,"version":"gemm")",
                    {"qweight I32 64 8", "scales F16 2 64", "qzeros I32 2 8"}),
      square_expert(R"("config_groups":{"a":{"weights":{"num_bits":8,"group_size":32}}})",
                    {"weight_packed I32 64 16", "weight_scale BF16 64 2", "weight_zero_point I32 16 2"}),
      stacked(R"({"model_type":"step3p5","swiglu_limits":[7.0,null],"block_configs":[{"num_experts":2}]})",
              {"gate_proj BF16 2 17 20", "up_proj BF16 2 17 20", "down_proj F32 2 20 17"}),
      stacked(R"({"model_type":"inkling2_text","mlp_gate_softcap":4,"mlp_up_softcap":25})",
              {"w13_weight BF16 2 34 20", "w2_weight F32 2 20 17"}),
      stacked(R"({"model_type":"gpt_oss","swiglu_limit":7.0,"num_local_experts":2})",
              {"gate_up_proj_blocks U8 2 64 1 16", "gate_up_proj_scales U8 2 64 1", "gate_up_proj_bias BF16 2 64",
               "down_proj_blocks U8 2 32 1 16", "down_proj_scales U8 2 32 1"}),
      stacked(R"({"text_config":{"model_type":"llama4_text","hidden_size":20}})",
              {"gate_up_proj BF16 2 20 34", "down_proj F32 2 17 20"}),
      stacked(
          R"({"model_type":"llama4_text"})",
          {"gate_up_proj U8 2 32 128", "gate_up_proj_weight_scale F8_E4M3 2 4 128", "gate_up_proj_weight_scale_2 F32",
           "down_proj U8 2 32 64", "down_proj_weight_scale F8_E4M3 2 4 64", "down_proj_weight_scale_2 F32 2"}),
      stacked(R"({"model_type":"qwen3_vl_moe_text"})",
              {"gate_up_proj F8_E4M3 2 32 128", "gate_up_proj_scale_inv F32 2 1 1", "down_proj F8_E4M3 2 64 32",
               "down_proj_weight_scale F32"}),
  };
}

}  // namespace hostmoe::test
