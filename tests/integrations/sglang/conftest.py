"""SGLang's CPU engine, kept on this host, and tiny models for it."""

import os
import sys
from pathlib import Path
from unittest import mock

import pytest
from server import ON_THE_CPU

SHIM = str(Path(__file__).parent / "shim")
sys.path += [SHIM, str(Path(__file__).parents[2] / "python")]  # The latter has writers of checkpoints.

# SGLang reads some of these when it is imported.
os.environ |= {
    "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), SHIM])),
    "SGLANG_USE_CPU_ENGINE": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "TORCHDYNAMO_DISABLE": "1",  # Compiling SGLang's small functions would take minutes.
    "TRITON_INTERPRET": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "no_proxy": "127.0.0.1",
}

SIZES = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 64,
    "moe_intermediate_size": 64,  # With less, the CPU engine would pad the share of each of two ranks.
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,  # The experts then decide the tokens.
}
SCALED = {
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 2.5,
}
LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 16}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
DEEPSEEK = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1, "rope_parameters": YARN}
FAMILIES = {
    "qwen3_moe": {"num_experts": 8, "head_dim": 16, "norm_topk_prob": True},
    "deepseek_v3": SCALED | LATENT | DEEPSEEK,
    "glm4_moe": SCALED | {"head_dim": 16},
    "gpt_oss": {"num_local_experts": 8, "head_dim": 16},
}


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A folder for each family. They are in float32, so that rounding decides no token."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    folders = {}
    for family, settings in FAMILIES.items():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES, **settings), dtype=torch.float32)
        folders[family] = tmp_path_factory.mktemp(family)
        model.save_pretrained(folders[family])
    return folders


@pytest.fixture(scope="session")
def resolved():
    """Turns the plug-in on in this process. Gives a function from a command line to SGLang's resolved arguments."""
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import prepare_server_args

    with mock.patch.dict(os.environ, HOSTMOE_SGLANG="1"):
        load_plugins()

    def resolve(model, *arguments):
        server_args = prepare_server_args(["--model-path", str(model), *ON_THE_CPU, *arguments])
        server_args.resolve_once()
        return server_args

    return resolve


@pytest.fixture(autouse=True)
def own_variables():
    """Resolving arguments sets variables, which the servers of later tests would inherit."""
    with mock.patch.dict(os.environ):
        yield
