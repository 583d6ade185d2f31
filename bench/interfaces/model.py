"""Writes a Qwen3-MoE of one layer around a problem's BF16 experts, for the hosts that load Hugging Face folders."""

import json

import numpy as np
import safetensors

from .problem import StoredProblem

HEAD_SIZE = 64
VOCABULARY = 128
LAYER = "model.layers.0"


def write_model(problem: StoredProblem) -> None:
    hidden, intermediate, experts, top_k = problem.shape
    config = {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "dtype": "bfloat16",
        "vocab_size": VOCABULARY,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "head_dim": HEAD_SIZE,
        "max_position_embeddings": 4096,
        "hidden_size": hidden,
        "moe_intermediate_size": intermediate,
        "num_experts": experts,
        "num_experts_per_tok": top_k,
    }
    (problem.folder / "config.json").write_text(json.dumps(config))

    # Only the experts are run, so the rest is zero.
    shapes = {
        **dict.fromkeys(["model.embed_tokens", "lm_head"], (VOCABULARY, hidden)),
        **dict.fromkeys(["model.norm", f"{LAYER}.input_layernorm", f"{LAYER}.post_attention_layernorm"], (hidden,)),
        **{f"{LAYER}.self_attn.{name}_proj": (HEAD_SIZE, hidden) for name in "qkv"},
        **{f"{LAYER}.self_attn.{name}_norm": (HEAD_SIZE,) for name in "qk"},
        f"{LAYER}.self_attn.o_proj": (hidden, HEAD_SIZE),
        f"{LAYER}.mlp.gate": (experts, hidden),
    }
    tensors = {name: np.zeros(shape, np.uint16) for name, shape in shapes.items()}
    for name, stack in zip(("gate", "up", "down"), problem.map_projections(), strict=True):
        tensors |= {f"{LAYER}.mlp.experts.{n}.{name}_proj": rows.view(np.uint16) for n, rows in enumerate(stack)}
    # NumPy has no BF16, so safetensors.numpy cannot write these.
    described = {
        f"{name}.weight": safetensors.TensorSpec(
            dtype="bfloat16", shape=bits.shape, data_ptr=bits.ctypes.data, data_len=bits.nbytes
        )
        for name, bits in tensors.items()
    }
    safetensors.serialize_file(described, problem.folder / "model.safetensors", {"format": "pt"})
