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
    r"num_hidden_layers|num_layers|depth": 2,
    r"\w*(num_attention_heads|num_key_value_heads)|num_heads": 4,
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
SETTINGS = {"gemma4": {"enable_moe_block": True}}

MAPPINGS = {
    transformers.AutoModelForCausalLM: modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    transformers.AutoModelForImageTextToText: modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    transformers.AutoModelForTokenClassification: modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    transformers.AutoModel: modeling_auto.MODEL_MAPPING_NAMES,
}


def shrunk(usual, settings):
    small = {}
    for key, value in usual.to_dict().items():
        if isinstance(part := getattr(usual, key, None) if key in usual.sub_configs else None, transformers.PreTrainedConfig):
            small[key] = shrunk(part, settings if part is usual.get_text_config() else {}).to_dict()
        elif value is None or isinstance(value, int | float):
            size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, key)), None)
            if size is not None and not isinstance(value, bool) and (value is not None or "expert" in key or "moe" in key):
                small[key] = size
    return type(usual)(**small | (settings if usual.get_text_config() is usual else {}))


def class_and_type(family):
    """A text model, where the family has one."""
    types = [name for name in transformers.CONFIG_MAPPING if configuration_auto.model_type_to_module_name(name) == family]
    types.sort(key=lambda name: not name.endswith("_text"))
    return next((auto, name) for auto, known in MAPPINGS.items() for name in types if name in known)


def experts_of(model):
    return {name: module for name, module in model.named_modules() if hasattr(module, "is_concatenated")}


def tiny_model(family, seed=0, **settings):
    torch.manual_seed(seed)
    auto, model_type = class_and_type(family)
    config = shrunk(transformers.AutoConfig.for_model(model_type), SETTINGS.get(family, {}) | settings)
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
