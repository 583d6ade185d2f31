// What a model's experts compute. Checkpoints do not say, or not all of it: it follows from the architecture.
#pragma once

#include <array>
#include <string_view>

#include "hostmoe/weights.hpp"

namespace hostmoe::checkpoint {

// Whether the activation has a limit, which the checkpoint then gives.
enum class Limit { never, perhaps, always };

struct Family {
  std::string_view gguf{};  // values of general.architecture, with blanks between
  std::string_view hub{};   // values of model_type in config.json, likewise
  ActivationKind activation = ActivationKind::swiglu;
  Limit limit = Limit::never;
  float hub_limit = 0;  // where config.json has none

  // The key that may name another function, if there is one. A family without a limit follows it.
  std::string_view hub_function = "hidden_act";

  // The merged tensor in which gate and up alternate row by row, by a part of its name.
  std::string_view alternating{};

  bool router_weight_on_input = false;
  bool router_has_further_ids = false;  // See Experts.

  // The router has a scale for each expert, which llama.cpp's converter makes down's.
  bool router_has_scales = false;

  // Why hostmoe does not compute these experts, if it does not.
  std::string_view refusal{};

  // Values of `architectures` in config.json, with blanks between. They count only if the model_type is unknown.
  std::string_view classes{};
};

inline constexpr std::array kFamilies = {
    Family{
        .gguf = "afmoe arctic bailingmoe bailingmoe2 beam clover_moe cohere2moe dbrx deepseek deepseek2 deepseek2-ocr "
                "deepseek32 deepseekocr dots1 dots3note ernie4_5-moe exaone-moe flint glm-dsa glm4moe glm4moelite "
                "granite granite_swa granitehybrid granitemoe hunyuan-moe hy_v3 jamba k2-horizon kimi-linear kolibri1 "
                "laguna lfm2moe llada-moe llama llama-embed maion-coder mellum metis16 mimo2 minicpm minimax-01 "
                "minimax-m2 mistral-large4 mistral3 mistral4 olmoe phimoe qwen2moe qwen35moe qwen3moe qwen3next "
                "qwen3vlmoe qwen4exp rnd1 xing4_0 zonos3",
        .hub =
            "afmoe axk1 axk2 beam cohere2_moe deepseek deepseek_ocr2_text deepseek_v2 deepseek_v3 deepseek_v32 dots1 "
            "dots3_note dots3_note_text ernie4_5_moe flex_olmo flint glm4_moe glm4_moe_lite glm4v_moe glm4v_moe_text "
            "Glm4vMoe_text glm_moe_dsa granitemoe granitemoe_swa granitemoehybrid granitemoeshared hunyuan_v1_moe "
            "hy_v3 iquest_q1 jamba kimi_k2 kimi_k3 kimi_k31 kimi_linear kolibri1 kolibri1_1 laguna lara_mini "
            "longcat_flash mellum mimo_v2 mimo_v2_flash minicpm5_moe minimax minimax_m1 minimax_m2 minimax_text_01 "
            "mistral4 mistral_large4_text mixtral olmoe param2moe phimoe qwen2_moe qwen3_5_moe qwen3_5_moe_text "
            "qwen3_moe qwen3_next qwen3_omni_moe_text qwen3_vl_moe qwen3_vl_moe_text qwen4_exp_text qwen4_moe_text "
            "sarvam_mla sarvam_moe solar_open step3_text unlimited-ocr unlimited_ocr unlimited_ocr_text",
        .classes =
            "AfmoeForCausalLM AXK1ForCausalLM BailingMoEForCausalLM BailingMoeForCausalLM BailingMoeV2_5ForCausalLM "
            "BailingMoeV2ForCausalLM BeamForCausalLM Cohere2MoeForCausalLM DeepseekForCausalLM DeepseekV2ForCausalLM "
            "DeepseekV32ForCausalLM DeepseekV3BidirectionalModel DeepseekV3ForCausalLM Ernie4_5_MoeForCausalLM "
            "Glm4MoeForCausalLM Glm4MoeLiteForCausalLM GlmMoeDsaForCausalLM GraniteMoeForCausalLM "
            "GraniteMoeSharedForCausalLM GraniteMoeSWAForCausalLM HunYuanMoEV1ForCausalLM HYV3ForCausalLM "
            "InternS1ProForConditionalGeneration IQuestQ1ForCausalLM JambaForCausalLM JambaForSequenceClassification "
            "K2HorizonForCausalLM KimiK31ForConditionalGeneration KimiK3ForConditionalGeneration "
            "KimiK3LinearForCausalLM KimiLinearForCausalLM LagunaForCausalLM LLaDA2MoeModelLM LongcatFlashForCausalLM "
            "MiMoV2FlashForCausalLM MiMoV2ForCausalLM MiniCPM5ForCausalLM MiniCPMForCausalLM MiniMaxM2ForCausalLM "
            "MistralLarge3ForCausalLM MixtralForCausalLM OlmoeForCausalLM PanguProMoEV2ForCausalLM "
            "PanguUltraMoEForCausalLM Param2MoEForCausalLM PhiMoEForCausalLM Qwen2MoeForCausalLM Qwen3MoeForCausalLM "
            "Qwen3NextForCausalLM SarvamMLAForCausalLM SarvamMoEForCausalLM SDARMoeForCausalLM Step3TextForCausalLM "
            "Step3VLForConditionalGeneration XllmForCausalLM"},
    Family{
        .hub = "aria_text lfm2_moe", .hub_function = "", .classes = "AriaForConditionalGeneration Lfm2MoeForCausalLM"},
    Family{.hub = "jetmoe", .hub_function = "activation_function"},
    Family{.hub = "inkling_mm_model inkling_model inkling_text",
           .alternating = "w13",
           .classes = "InklingForCausalLM InklingForConditionalGeneration"},
    Family{
        .gguf = "llama4", .hub = "llama4 llama4_text", .router_weight_on_input = true, .classes = "Llama4ForCausalLM"},
    Family{.gguf = "zaya1", .hub = "zaya", .router_has_further_ids = true, .classes = "ZayaForCausalLM"},

    Family{.gguf = "deepseek4 deepseek41 dflash maple",
           .hub = "deepseek_v4 deepseek_v41 deepseek_v41_text",
           .limit = Limit::always,
           .hub_limit = 10,
           .classes = "DeepseekV41ForCausalLM DeepseekV4ForCausalLM DeepseekV4ForConditionalGeneration"},
    Family{
        .gguf = "glm5-next glm5next hy_v4 hyv4",
        .hub = "glm5_next glm5_next_text hy_v4 hy_v4_flash hy_v4_flash_text hy_v4_vl_text",
        .limit = Limit::perhaps,
        .hub_limit = 10,
        .classes =
            "Glm5NextForCausalLM Glm5NextForConditionalGeneration HYV4FlashForConditionalGeneration HYV4ForCausalLM"},
    Family{.hub = "exaone_moe", .limit = Limit::perhaps, .classes = "ExaoneMoEForCausalLM ExaoneMoeForCausalLM"},
    Family{.gguf = "bailingmoe3",
           .hub = "bailing_hybrid",
           .activation = ActivationKind::swiglu_capped,
           .limit = Limit::perhaps,
           .classes = "BailingMoeV3ForCausalLM"},
    Family{.gguf = "step35",
           .hub = "step3p5 step5",
           .activation = ActivationKind::swiglu_capped,
           .limit = Limit::perhaps,
           .hub_function = "",
           .classes = "Step3p5ForCausalLM Step5ForCausalLM Step5ForConditionalGeneration"},
    Family{.gguf = "gpt-oss",
           .hub = "gpt_oss gpt_oss_puzzle",
           .activation = ActivationKind::swiglu_oai,
           .hub_limit = 7,
           .hub_function = "",
           .alternating = "gate_up_proj",
           .classes = "GptOssForCausalLM"},
    Family{.gguf = "gptoss", .activation = ActivationKind::swiglu_oai, .alternating = "gate_up_exps"},  // Ollama's
    Family{.gguf = "minimax-m3",
           .hub = "minimax_m3_vl minimax_m3_vl_text openai_privacy_filter",
           .activation = ActivationKind::swiglu_oai,
           .hub_limit = 7,
           .hub_function = "",
           .classes = "MiniMaxM3SparseForCausalLM MiniMaxM3SparseForConditionalGeneration"},

    Family{.gguf = "gemma4",
           .hub = "diffusion_gemma_text gemma4 gemma4_text",
           .activation = ActivationKind::geglu,
           .hub_function = "hidden_activation",
           .router_has_scales = true,
           .classes = "Gemma4ForCausalLM"},
    // llama.cpp gives Grok the tanh form, and SGLang the exact one.
    Family{.gguf = "grok", .activation = ActivationKind::geglu},
    Family{.activation = ActivationKind::geglu_erf,
           .hub_function = "",
           .classes = "Grok1ForCausalLM Grok1ModelForCausalLM"},
    Family{.gguf = "inkling2 inkling2_loop kimi-k3 kimi-k31",
           .hub = "ernie5_5_moe inkling2_loop_text inkling2_text",
           .activation = ActivationKind::situ,
           .hub_function = "",
           .alternating = "w13",
           .classes = "Ernie5_5_MoeForCausalLM"},
    Family{.gguf = "smallthinker", .activation = ActivationKind::reglu},
    Family{.gguf = "nomic-bert-moe", .activation = ActivationKind::gelu},
    Family{.gguf = "nemotron_h nemotron_h_moe nemotron_h_omni",
           .hub = "nemotron_h nemotron_h_puzzle",
           .activation = ActivationKind::relu2,
           .hub_function = "mlp_hidden_act",
           .classes = "NemotronHForCausalLM NemotronHPuzzleForCausalLM"},

    Family{.gguf = "muse-spark",
           .hub = "ergo muse_spark_text",
           .refusal = "it normalizes each expert's output",
           .classes = "ErgoForCausalLM"},
    Family{.gguf = "grovemoe", .refusal = "a second stack of experts follows the first in each layer"},
    Family{.hub = "ernie4_5_moe_vl ernie4_5_vl_moe_text",
           .refusal = "each layer has experts of two sizes, for text and for images"},
    Family{.hub = "nllb-moe switch_transformers",
           .refusal = "its encoder and its decoder both have experts, so a layer's number names two stacks"},
    Family{.hub = "dbrx",
           .refusal = "its safetensors have each stack as one flat matrix (its GGUF files are read)",
           .classes = "DbrxForCausalLM NomicBertModel"},
    Family{.refusal = "its layers share a few stacks of experts", .classes = "InternS2MobiusForConditionalGeneration"},
    Family{.hub = "moondream3",
           .refusal = "its experts compute gelu(g) * (u + 1)",
           .classes = "HfMoondream Moondream3ForCausalLM"},
    Family{.refusal = "its experts cap their products with tanh before they square them",
           .classes = "Nemotron4ForConditionalGeneration"},
};

// Family::gguf, Family::hub or Family::classes.
using FamilyNames = std::string_view Family::*;

// Null if there is none.
const Family* find_family(FamilyNames names, std::string_view architecture);

// Throws Error unless there is a family and it has no refusal. `key` is where the checkpoint names its architecture.
void check_family(const Family* family, std::string_view key, std::string_view architecture);

// Whether the rows of gate and up alternate in a merged tensor, rather than gate's coming first. Throws Error if that
// is in doubt. The family may be null.
bool rows_alternate(const Family* family, std::string_view tensor, bool has_bias);

}  // namespace hostmoe::checkpoint
