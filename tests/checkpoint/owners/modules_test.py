"""Walks transformers' own list of models with experts. Each family's experts module is saved alone, and compared."""

import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch
import transformers
from conftest import command
from models_test import EXPERTS, HIDDEN, as_function
from safetensors.torch import save_file
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.core_model_loading import PrefixChange, revert_weight_conversion

SOURCES = (Path(transformers.__file__).parent / "models").glob("*/modeling_*.py")
FOLDERS = {path.parent.name for path in SOURCES if re.search(r"^class \w+Experts\(", path.read_text(), re.M)}
# These have only a configuration, and run on another folder's model.
BORROWED = {"param2moe": "glm4_moe", "sarvam_mla": "deepseek_v3", "sarvam_moe": "glm4_moe"}
REFUSED = {
    "dbrx": "one flat matrix",
    "ergo": "normalizes each expert's output",
    "ernie4_5_vl_moe": "experts of two sizes",
    "muse_spark": "normalizes each expert's output",
    "nllb_moe": "encoder and its decoder",
    "switch_transformers": "encoder and its decoder",
}
MODEL_TYPES = {"inkling": "inkling_mm_model", "nllb_moe": "nllb-moe"}

LAYER = 1
SETTINGS = {
    r"hidden_size|moe_hidden_size|d_model": HIDDEN,
    r"(moe_)?intermediate_size|(expert_)?ffn_hidden_size": 40,
    r"num_experts|num_local_experts|n_routed_experts|moe_num_experts": EXPERTS,
    r"num_experts_per_tok(en)?|top_k_experts|moe_top_?k|moe_k": 2,
    r"swiglu_limit|mlp_gate_softcap": 1.5,
    r"swiglu_alpha|mlp_up_softcap": 1.25,
    r"swiglu_limits|expert_swiglu_limit_list": [0, 1.5],
}
# Where the module is, unless that is mlp.experts in a layer of the language model.
PATHS = {
    "aria": "model.language_model.model.layers.{}.mlp.experts",
    "diffusion_gemma": "model.decoder.layers.{}.experts",
    "dots3_note|inkling2.*": "model.layers.{}.mlp.experts",
    "gemma4": "model.language_model.layers.{}.experts",
    "granitemoe.*": "model.layers.{}.block_sparse_moe.experts",
    "jamba|lfm2_moe": "model.layers.{}.feed_forward.experts",
    "llama4": "language_model.model.layers.{}.feed_forward.experts",
    "nemotron_h": "model.layers.{}.mixer.experts",
    "qwen3_omni_moe": "thinker.model.layers.{}.mlp.experts",
}


def lookup(patterns, name, otherwise):
    return next((value for pattern, value in patterns.items() if re.fullmatch(pattern, name)), otherwise)


def tiny_config(family):
    config = transformers.AutoConfig.for_model(MODEL_TYPES.get(family, family))
    text = config.get_text_config()
    for key, value in list(vars(text).items()):
        if (small := lookup(SETTINGS, key, value)) is not value:
            setattr(text, key, small)
    text._experts_implementation = "eager"
    return config, text


def with_large_weights(module):
    for weights in module.parameters():
        weights.normal_(0, 0.3)  # so that the limits matter
    return module


def save(folder, config, tensors):
    folder.mkdir()
    config.to_json_file(folder / "config.json")
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


def under_published_names(config, tensors):
    """As save_pretrained converts them, without a whole model."""
    text = config.get_text_config()
    keys = dict.fromkeys([config.model_type, text.model_type, type(text).__name__.replace("Config", "Model")])
    model = torch.nn.Module()
    model.config, model.get_parameter = config, tensors.get
    steps = (step for key in keys for step in get_checkpoint_conversion_mapping(key) or [])
    model._weight_conversions = [step for step in steps if not isinstance(step, PrefixChange)]
    return revert_weight_conversion(model, dict(tensors))


@pytest.mark.parametrize("family", sorted((FOLDERS | set(BORROWED)) - set(REFUSED) - {"jetmoe"}))
def test_a_family_gives_the_output_of_its_experts_module(tmp_path, check_layer, family):
    config, text = tiny_config(family)
    folder = BORROWED.get(family, family)
    source = vars(importlib.import_module(f"transformers.models.{folder}.modeling_{folder}"))
    kind = next(value for name, value in source.items() if name.endswith("Experts") and inspect.isclass(value))
    module = with_large_weights(
        kind(text, LAYER) if "layer_idx" in inspect.signature(kind.__init__).parameters else kind(text)
    )
    usual = "model." + "language_model." * (text is not config) + "layers.{}.mlp.experts"
    tensors = {
        f"{lookup(PATHS, family, usual).format(LAYER)}.{key}": value for key, value in module.state_dict().items()
    }
    for name, saved in {"in memory": tensors, "published": under_published_names(config, tensors)}.items():
        check_layer(save(tmp_path / name, config, saved), LAYER, HIDDEN, EXPERTS, as_function(module))


def test_jetmoe_whose_attention_has_experts_too(tmp_path, check_layer):
    from transformers.models.jetmoe.modeling_jetmoe import JetMoeMoA, JetMoeMoE

    config, _ = tiny_config("jetmoe")
    mlp = with_large_weights(JetMoeMoE(config))
    modules = {"mlp": mlp, "self_attention.experts": with_large_weights(JetMoeMoA(config))}
    tensors = {
        f"model.layers.1.{path}.{key}": value for path in modules for key, value in modules[path].state_dict().items()
    }

    def one_expert(state, expert):
        sizes = [int(each == expert) for each in range(EXPERTS)]
        gate, up = mlp.input_linear(state[None], sizes).chunk(2, -1)
        return mlp.output_linear(mlp.activation(gate) * up, sizes)[0]

    def experts(states, ids, weights):
        slots = [[one_expert(state, expert) for expert in row] for state, row in zip(states, ids, strict=True)]
        return (torch.stack([torch.stack(row) for row in slots]) * weights[..., None]).sum(1)

    check_layer(save(tmp_path / "model", config, tensors), LAYER, HIDDEN, EXPERTS, experts)


@pytest.mark.parametrize("family", REFUSED)
def test_the_rest_are_refused_with_their_reason(tmp_path, family):
    config = transformers.AutoConfig.for_model(MODEL_TYPES.get(family, family))
    call = {
        "hidden_states": torch.zeros(1, 1),
        "expert_ids": torch.zeros(1, 1).int(),
        "router_weights": torch.ones(1, 1),
    }
    save_file(call, tmp_path / "in")
    files = ("--input", tmp_path / "in", "--output", tmp_path / "out")
    with pytest.raises(AssertionError, match=REFUSED[family]):
        command("HOSTMOE", "run", save(tmp_path / "model", config, {"other": torch.zeros(1)}), "--layer", 1, *files)


def test_the_list_is_found():
    assert len(FOLDERS) >= 78
    assert set(REFUSED) < FOLDERS
