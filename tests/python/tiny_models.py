"""A tiny random model of any family, made by shrinking its default configuration."""

import re

import torch
import transformers
from transformers.models.auto import configuration_auto, modeling_auto

TOKENS = torch.randint(3, 60, (2, 7), generator=torch.Generator().manual_seed(0))

# By a pattern for the setting's whole name. The first that matches counts.
SIZES = {
    r"(\w+_)?vocab_size\w*": 64,
    r"hidden_size|d_model|embed_dim|out_hidden_size": 64,
    r"\w*(intermediate_size|ffn_hidden_size|ffn_dim|intermediate_dim)\w*": 32,
    r"num_hidden_layers|num_layers|depth|encoder_layers": 2,
    r"canvas_length": 8,
    r"\w*(num_attention_heads|num_key_value_heads)|num_heads|encoder_attention_heads": 4,
    r"num_experts|num_local_experts|n_routed_experts|moe_num_experts": 4,
    r"num_experts_per_tok(en)?|top_k_experts|moe_topk|moe_k": 2,
    r"n_group|topk_group|num_expert_group": 1,
    r"(q|kv|o)_lora_rank": 32,
    r"first_k_dense_replace|num_dense_layers|moe_layer_start_index": 0,
    r"pad_token_id|bos_token_id": 0,
    r"eos_token_id": 1,
    r"swiglu_limit": 0.8,
    r"swiglu_alpha": 1.25,
}

# What that leaves wrong in a family's text model.
SPARSE = {"mlp_layer_types": ["dense", "sparse"]}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
INDEXED = {"layer_types": ["linear_attention", "indexed_attention"]}
INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 256, "indexer_budget": 16}
ROPE = {"rope_type": "default", "rope_theta": 1e4}
SETTINGS = {
    "bailing_hybrid": HYBRID | {"expert_swiglu_limit_list": [0, 0.8]},
    "beam": SPARSE,
    "deepseek_ocr2": SPARSE,
    "dots1": {"n_shared_experts": 1},
    "ernie4_5_vl_moe": {"moe_intermediate_size": [32, 32], "rope_parameters": ROPE | {"mrope_section": [3, 3, 2]}},
    "flint": {"mlp_only_layers": [0]},
    "gemma4": {"enable_moe_block": True},
    "glm4v_moe": {"rope_parameters": ROPE | {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}},
    "glm5_next": SPARSE | INDEXED | {"linear_num_heads": 2},
    "granitemoehybrid": HYBRID | {"mamba_n_heads": 4, "mamba_d_state": 4},
    "hunyuan_v1_moe": {"head_dim": 16},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "kimi_linear": HYBRID,
    "kolibri1_1": {"index_num_heads": 1, "mlp_only_layers": [0], "index_layers": [1]}
    | {"layer_types": ["sliding_attention", "indexed_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "qwen3_5_moe": HYBRID,
    "qwen3_next": HYBRID,
    "qwen4_exp": INDEXED | INDEXER | {"indexer_compress_ratio": 4},
    "qwen4_moe": INDEXED,
    "step3p7": SPARSE | {"sliding_window": 8, "swiglu_limits": [0, 0.8]},
    "zaya": {"num_experts_per_tok": 1},
}

MAPPINGS = {
    transformers.AutoModelForCausalLM: modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    transformers.AutoModelForImageTextToText: modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    transformers.AutoModelForTokenClassification: modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    transformers.AutoModel: modeling_auto.MODEL_MAPPING_NAMES,
}


def shrunk(usual, settings):
    if hasattr(usual, "depths"):  # a tower whose lists fix its layers
        return type(usual)(hidden_sizes=[8] * len(usual.depths), out_hidden_size=64)
    small = {}
    for key, value in usual.to_dict().items():
        if isinstance(
            part := getattr(usual, key, None) if key in usual.sub_configs else None, transformers.PreTrainedConfig
        ):
            small[key] = shrunk(part, settings if part is usual.get_text_config() else {}).to_dict()
        elif value is None or isinstance(value, int | float):
            size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, key)), None)
            if (
                size is not None
                and not isinstance(value, bool)
                and (value is not None or "expert" in key or "moe" in key)
            ):
                small[key] = size
    return type(usual)(**small | (settings if usual.get_text_config() is usual else {}))


def class_and_type(family):
    """A text model, where the family has one."""
    types = [
        name for name in transformers.CONFIG_MAPPING if configuration_auto.model_type_to_module_name(name) == family
    ]
    types.sort(key=lambda name: not name.endswith("_text"))
    return next((auto, name) for auto, known in MAPPINGS.items() for name in types if name in known)


def experts_of(model):
    return {name: module for name, module in model.named_modules() if hasattr(module, "is_concatenated")}


def tiny_model(family, seed=0, **settings):
    torch.manual_seed(seed)
    auto, model_type = class_and_type(family)
    config = shrunk(transformers.AutoConfig.for_model(model_type), SETTINGS.get(family, {}) | settings)
    if family == "qwen3_omni_moe":
        config.vision_start_token_id = 63  # only its checkpoints have this
    with torch.device("meta"):
        assert auto.from_config(config).num_parameters() < 1e8
    model = auto.from_config(config, dtype=torch.float32, experts_implementation="eager").eval()
    for name, weights in model.named_parameters():
        if not weights.any() and re.search(r"router|\.gate\.", name):
            weights.data.normal_(0, 0.1)
    for module in experts_of(model).values():
        for weights in module.parameters():
            weights.data.normal_(0, 0.2)  # so that the experts, and their clamps, decide the logits
    return model
