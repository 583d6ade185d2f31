"""Walks vLLM's and SGLang's own lists of models with experts, so that an upgrade shows what is new.

It reads their source and imports neither. HOST_ENVIRONMENTS names the folder that has their environments.
"""

import json
import os
import re
from pathlib import Path

import pytest
from cli_test import hostmoe
from hub_test import Model

MAKES_EXPERTS = re.compile(r"\b(FusedMoE\w*|get_moe_impl_class\([^)]*\)|fused_experts|fused_moe)\(")
# Draft heads have their target's experts, transformers has a test of its own, and the rest are dense.
LEFT_OUT = re.compile(
    r".*(MTP|NextN|Draft).*|Transformers.*|Gte.*|Ernie4_5_ForCausalLM|HunYuanDenseV1ForCausalLM|PanguEmbedded.*"
)
REFUSED = {
    "DbrxForCausalLM": "one flat matrix",
    "ErgoForCausalLM": "normalizes each expert's output",
    "HfMoondream": "(u + 1)",
    "InternS2MobiusForConditionalGeneration": "share a few stacks",
    "Moondream3ForCausalLM": "(u + 1)",
    "Nemotron4ForConditionalGeneration": "with tanh",
    "NomicBertModel": "one flat matrix",
}
# By the function that the host names where it makes the experts.
KINDS = {
    "silu": {"swiglu", "swiglu_capped", "swiglu_oai"},
    "gelu": {"geglu_erf"},
    "gelu_tanh": {"geglu"},
    "situ": {"situ"},
    "swigluoai": {"swiglu_oai"},
    "swigluoai_uninterleave": {"swiglu_oai"},
}


def package(name):
    found = sorted(Path(os.environ["HOST_ENVIRONMENTS"]).glob(f"{name}/lib/*/site-packages/{name}"))
    if not found:
        pytest.skip(f"{name} is not installed")
    return found[0]


def models_of_vllm():
    root = package("vllm")
    registry = (root / "model_executor/models/registry.py").read_text(encoding="utf-8")
    for name, module in re.findall(r'"(\w+)": \(\s*"([\w.]+)",\s*"\w+",?\s*\)', registry):
        is_package = module.startswith("vllm.")
        folder = root.parent / module.replace(".", "/") if is_package else root / "model_executor/models"
        files = folder.rglob("*.py") if is_package else folder.glob(f"{module}.py")
        yield name, "".join(file.read_text(encoding="utf-8") for file in files)


def models_of_sglang():
    for file in (package("sglang") / "srt/models").glob("*.py"):
        code = file.read_text(encoding="utf-8")
        entries = re.search(r"^EntryClass = (\[.*?\]|\w+)", code, re.M | re.S)
        for name in re.findall(r"\w+", entries[1]) if entries else []:
            yield name, code


@pytest.mark.parametrize("models_of", [models_of_vllm, models_of_sglang])
def test_every_class_is_supported_or_refused_with_a_reason(tmp_path, models_of):
    models = {name: code for name, code in models_of() if MAKES_EXPERTS.search(code) and not LEFT_OUT.fullmatch(name)}
    assert len(models) >= 59
    model = Model(tmp_path)
    with_gate = model.tensors
    for name, code in models.items():
        has_gate = not name.startswith("Nemotron")
        model.tensors = {key: value for key, value in with_gate.items() if has_gate or "gate_proj" not in key}
        if name == "GptOssForCausalLM":
            prefix = "model.layers.1.mlp.experts."
            model.tensors = {prefix + "gate_up_proj": ("F32", [3, 64, 128]), prefix + "down_proj": ("F32", [3, 64, 64])}
        model.config = {"architectures": [name], "activation_situ_beta": 4, "activation_situ_linear_beta": 25}
        report = json.loads(hostmoe("inspect", model.save().folder, "--json", status=int(name in REFUSED)).stdout)
        if name in REFUSED:
            assert REFUSED[name] in report["refused"][0]["error"]
            continue
        for call in MAKES_EXPERTS.finditer(code):
            arguments = code[call.end() :].split("\n        )")[0]
            for function in re.findall(r'\bactivation="(\w+)"', arguments):
                assert report["groups"][0]["activation"] in KINDS[function], name
    print(f"{len(models.keys() - REFUSED)} of {len(models)} are supported")
