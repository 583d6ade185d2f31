"""A folder in Mistral's own format, which vLLM prefers wherever it finds one."""

import json
import re

import pytest
from loading import Loaded, random_states
from safetensors.torch import load_file, save_file
from support import error_of

RENAMED = {
    r"^model\.": "",
    "^embed_tokens": "tok_embeddings",
    "^lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    r"self_attn\.(q_a|q_b|kv_a|kv_b|o)_proj": r"attention.w\1",
    r"self_attn\.(q_a|kv_a)_layernorm": r"attention.\1_norm",
    r"mlp\.(\w+_proj)": r"feed_forward.\1",
    r"mlp\.": "",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
}


def write_as_mistral_large_3(deepseek, config, folder):
    tensors = {name: each for name, each in load_file(deepseek / "model.safetensors").items() if "e_score" not in name}
    for old, new in RENAMED.items():
        tensors = {re.sub(old, new, name): each for name, each in tensors.items()}
    save_file(tensors, folder / "consolidated.safetensors")
    latent = ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    params = {name: getattr(config, name) for name in latent}
    params |= {"dim": 64, "n_layers": 3, "n_heads": 4, "n_kv_heads": 4, "hidden_dim": 32, "vocab_size": 64}
    params |= {"norm_eps": 1e-6, "rope_theta": 1e4, "max_position_embeddings": 128}
    params["llama_4_scaling"] = {"original_max_position_embeddings": 128, "beta": 0.1}
    params["moe"] = {"num_experts": 8, "num_experts_per_tok": 2, "expert_hidden_dim": 32, "num_shared_experts": 1}
    params["moe"] |= {"first_k_dense_replace": 1, "route_every_n": 1, "routed_scale": 1.0}
    params["moe"] |= {"num_expert_groups": 1, "num_expert_groups_per_tok": 1}
    (folder / "params.json").write_text(json.dumps(params))


@pytest.mark.parametrize("load_format", ["auto", "mistral"])
def test_its_experts_give_what_vllms_own_do(tiny, tmp_path, monkeypatch, load_format):
    folder, model = tiny["deepseek_v3"]
    write_as_mistral_large_3(folder, model.config, tmp_path)
    monkeypatch.setenv("HOSTMOE_VLLM_LAYERS", "0")  # That layer has no experts.
    stock = Loaded(tmp_path, load_format=load_format)
    assert stock.config.model_config.architecture == "MistralLarge3ForCausalLM"
    expected = stock.mlp(2, random_states(9)).numpy()
    monkeypatch.delenv("HOSTMOE_VLLM_LAYERS")
    ours = Loaded(tmp_path, load_format=load_format)
    assert error_of(ours.mlp(2, random_states(9)), expected) < 1e-2
    assert sum(ours.stack(2).quant_method.host_layer.expert_hits()) == 9 * 2
