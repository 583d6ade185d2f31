"""Walks llama.cpp's own list of architectures, so that an upgrade shows what is new."""

import json
import os
import re
from pathlib import Path

from cli_test import hostmoe
from families_test import make_tensors, write

SOURCE = Path(os.environ["LLAMA_SOURCE"]) / "src"
# Their loaders have code for experts that no model of that name reaches.
DENSE = {"ernie4_5", "lfm2", "paddleocr", "refact"}
REFUSED = {"grovemoe": "a second stack", "muse-spark": "normalizes each expert's output"}
KINDS = {
    "SILU": {"swiglu", "swiglu_capped"},
    "GELU": {"geglu", "gelu"},
    "RELU": {"reglu"},
    "RELU_SQR": {"relu2"},
    "SITU": {"situ"},
    "SWIGLU_OAI_MOE": {"swiglu_oai"},
}


def code_of(path):
    return re.sub(r"//.*", "", path.read_text(encoding="utf-8"))


def routed_architectures():
    """Each name, with the source of the files that load its experts, which may be those of a parent class."""
    names = dict(re.findall(r'\{\s*(LLM_ARCH_\w+),\s*"([^"]+)"', code_of(SOURCE / "llama-arch.cpp")))
    parents = dict(re.findall(r"^struct (llama_model_\w+) : public (\w+)", code_of(SOURCE / "models/models.h"), re.M))
    loaders = {}
    for code in map(code_of, (SOURCE / "models").glob("*.cpp")):
        if "LLM_TENSOR_FFN_DOWN_EXPS" in code:
            loaders |= dict.fromkeys(re.findall(r"^void (llama_model_\w+)::load_", code, re.M), code)
    found = {}
    made = re.findall(r"case (LLM_ARCH_\w+):\s*return new (llama_model_\w+)\(", code_of(SOURCE / "llama-model.cpp"))
    for architecture, model in made:
        while model is not None and model not in loaders:
            model = parents.get(model)
        if model is not None and names[architecture] not in DENSE:
            found[names[architecture]] = loaders[model]
    return found


def test_every_architecture_is_supported_or_refused_with_a_reason(tmp_path):
    architectures = routed_architectures()
    assert len(architectures) >= 78
    for name, code in architectures.items():
        has_limit = "LLM_KV_SWIGLU_CLAMP_EXP" in code
        kinds = ["gate", "up", "down"] if "GATE_EXPS" in code or "gate_up_exps" in code else ["up", "down"]
        constants = {"activation.situ_beta": 4.0, "activation.situ_linear_beta": 25.0}
        limits = [3.0] if has_limit or name == "deepseek41" else None  # which inherits the code that reads it
        (path,) = write(tmp_path, name, make_tensors(kinds), limits, constants=constants, top_k=None)
        report = json.loads(hostmoe("inspect", path, "--json", status=int(name in REFUSED)).stdout)
        if name in REFUSED:
            assert REFUSED[name] in report["refused"][0]["error"]
            continue
        (group,) = report["groups"]
        assert (group["limit"] == 3) == bool(limits), name
        # Some build their graph in another file.
        for function in re.findall(r"build_moe_ffn\([^;]*?LLM_FFN_(\w+)", code):
            assert group["activation"] in KINDS[function], name
    print(f"{len(architectures) - len(REFUSED)} of {len(architectures)} are supported")
