"""Whole tiny models of the most used families, saved by transformers, against transformers' own experts module."""

import re

import pytest
import torch
import transformers

HIDDEN, EXPERTS = 64, 4

# Each is set where the configuration has it.
TINY = {
    "vocab_size": 32,
    "vocab_size_per_layer_input": 32,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "hidden_size": HIDDEN,
    "intermediate_size": 40,
    "moe_intermediate_size": 40,
    "intermediate_size_mlp": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "first_k_dense_replace": 1,
    "num_experts": EXPERTS,
    "num_local_experts": EXPERTS,
    "n_routed_experts": EXPERTS,
    "num_experts_per_tok": 2,
    "top_k_experts": 2,
    "enable_moe_block": True,
    "n_group": 1,
    "topk_group": 1,
    "swiglu_limit": 1.5,
    "swiglu_alpha": 1.25,
}
SPARSE = {"mlp_layer_types": ["dense", "sparse"]}
MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 4}
NEMOTRON = {"layers_block_type": ["attention", "moe"], "moe_shared_expert_intermediate_size": 8}

MODELS = [
    ("deepseek_v2", {}),
    ("deepseek_v3", {}),
    ("deepseek_v32", SPARSE),
    ("deepseek_v4", {}),
    ("gemma4_text", {}),
    ("gemma4", {}),
    ("glm4_moe", {}),
    ("glm4_moe_lite", SPARSE),
    ("glm4v_moe", {}),
    ("glm_moe_dsa", SPARSE),
    ("glm5_next", SPARSE),
    ("gpt_oss", {}),
    ("granitemoe", {}),
    ("granitemoehybrid", MAMBA),
    ("granitemoeshared", {}),
    ("kimi_k25", {}),
    ("llama4_text", {}),
    ("llama4", {}),
    ("minimax", {}),
    ("minimax_m2", {}),
    ("minimax_m3_vl", SPARSE),
    ("mixtral", {}),
    ("nemotron_h", NEMOTRON),
    ("nemotron_h", NEMOTRON | {"moe_latent_size": 24}),
    ("olmoe", {}),
    ("qwen2_moe", {}),
    ("qwen3_moe", {}),
    ("qwen3_next", {}),
    ("qwen3_vl_moe", {}),
    ("qwen3_vl_moe", {"moe_intermediate_size": HIDDEN}),
    ("qwen3_5_moe_text", {}),
    ("qwen3_5_moe", {}),
]

TINY_TOWER = {"depth": 1, "num_hidden_layers": 1, "hidden_size": 96, "intermediate_size": 8, "out_hidden_size": HIDDEN}
TINY_TOWER |= {
    "projection_intermediate_size": 8,
    "num_heads": 4,
    "num_attention_heads": 4,
    "position_embedding_size": 8,
}


def known(settings, config):
    return {key: value for key, value in settings.items() if key in config.to_dict()}


def tiny_model(model_type, settings):
    usual = transformers.AutoConfig.for_model(model_type)
    text = known(TINY, usual.get_text_config()) | settings
    if usual.get_text_config() is usual:
        return transformers.AutoModelForCausalLM.from_config(type(usual)(**text))
    tower = known(TINY_TOWER, usual.vision_config) if usual.vision_config else None
    return transformers.AutoModelForImageTextToText.from_config(type(usual)(text_config=text, vision_config=tower))


def experts_of(model):
    """By their layer."""
    found = {re.search(r"layers\.(\d+)\.(\w+\.)?experts$", name): module for name, module in model.named_modules()}
    return {int(match[1]): module for match, module in found.items() if match}


def as_function(module):
    if type(module).__name__ != "Llama4TextExperts":
        return module

    # As its caller does: every expert gets every token, times a weight that is 0 unless the router chose it.
    def weighted_inputs(states, ids, weights):
        scores = torch.zeros(len(states), module.num_experts).scatter(1, ids, weights)
        return module((scores.T[:, :, None] * states).flatten(0, 1)).view(-1, *states.shape).sum(0)

    return weighted_inputs


@pytest.mark.parametrize(("model_type", "settings"), MODELS, ids=[name for name, _ in MODELS])
def test_a_saved_model_gives_the_output_of_its_experts(tmp_path, check_layer, model_type, settings):
    model = tiny_model(model_type, settings)
    model.set_experts_implementation("eager")
    layer, module = max(experts_of(model).items())
    for weights in module.parameters():
        weights.normal_(0, 0.3)  # large enough that the clamps matter
    for original_names in (True, False):
        folder = tmp_path / f"modèle {original_names}"
        model.save_pretrained(
            folder, max_shard_size="40KB" if original_names else "1GB", save_original_format=original_names
        )
        hidden = settings.get("moe_latent_size", HIDDEN)
        check_layer(folder, layer, hidden, EXPERTS, as_function(module), config_states_all=True)
