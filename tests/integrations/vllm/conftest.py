"""The tiny models that the tests share."""

import os
import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[2] / "python"))

os.environ.update(
    VLLM_TARGET_DEVICE="cpu",
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    TRITON_INTERPRET="1",  # Triton reads it when it is imported.
    VLLM_CPU_CI_ENV="1",  # With this, vLLM traces a model as usual, but does not spend minutes in Inductor.
)

# vLLM's attention on a CPU has kernels for only some sizes of a head.
SETTINGS = {
    "qwen3_moe": {"head_dim": 32, "num_local_experts": 8},
    "deepseek_v3": {
        "num_hidden_layers": 3,
        "first_k_dense_replace": 1,
        "n_routed_experts": 8,
        "n_group": 2,
        "routed_scaling_factor": 2.5,
        "kv_lora_rank": 512,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
    },
    "gpt_oss": {"head_dim": 32, "swiglu_limit": 7.0, "swiglu_alpha": 1.702},
}


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """By family, the folder of a model and the same model in transformers."""
    from tiny_models import tiny_model

    models = {}
    for family, settings in SETTINGS.items():
        folder, model = tmp_path_factory.mktemp(family), tiny_model(family, **settings)
        for name, weights in model.named_parameters():
            if "shared_experts" in name or name.endswith("mlp.gate.weight"):
                weights.data.normal_(0, 0.2)
        model.save_pretrained(folder)
        models[family] = folder, model
    return models
