"""Finds one of vLLM's layers of experts in the model's files."""

import math
import re
from typing import Any

import torch
from vllm.model_executor.layers.quantization.online.base import OnlineQuantizationConfig

from .. import Activation, Experts
from .._drafts import StoredLayer
from .._gguf import stated_numbers
from .._runtimes import check_sizes, stored_experts
from ._loading import Load
from ._settings import refusal

SIZE_NAMES = "intermediate|ffn|expert_hidden"

# vLLM's functions that have no parameters.
PLAIN_ACTIVATIONS: dict[str, Any] = {
    "gelu": "geglu_erf",
    "gelu_tanh": "geglu",
    "silu_no_mul": "silu",
    "gelu_no_mul": "gelu_erf",
    "gelu_tanh_no_mul": "gelu",
    "relu2_no_mul": "relu2",
}


def activation_of(moe: Any) -> Activation:
    """What vLLM's own kernels would compute for this FusedMoEConfig."""
    name, limit = moe.activation.value, moe.swiglu_limit or 0.0
    if name == "silu":
        return Activation("swiglu", limit=limit)
    if name == "swiglustep":
        return Activation("swiglu_capped", limit=limit or 7.0)
    if name == "swigluoai":
        return Activation("swiglu_oai", limit=7.0)
    if name == "swigluoai_uninterleave" and moe.swiglu_beta == 1:
        return Activation("swiglu_oai", limit=limit or math.inf, alpha=moe.swiglu_alpha or 1.0)
    if name == "situ":
        return Activation("situ", alpha=moe.activation_situ_beta, limit=max(moe.activation_situ_linear_beta or 0, 0))
    if name in PLAIN_ACTIVATIONS:
        return Activation(PLAIN_ACTIVATIONS[name])
    raise refusal(f"experts whose activation is {name}", "serve another model")


def bits_asked_for(layer: Any) -> int | None:
    """The size to which vLLM would round this layer's float experts while it loads them, if it would."""
    config = layer.quant_config
    if config is not None and config.get_name() == "experts_int8":
        return 8
    if not isinstance(config, OnlineQuantizationConfig):
        config = getattr(config, "online_quantization_config", None)
    target = config and config.resolve_quant_method_cls(type(layer), layer.layer_name)
    if not target:
        return None
    *_, specification, method = target
    if specification.weight.dtype in (torch.float8_e4m3fn, torch.int8):
        return 8
    if any(name in method.__name__.lower() for name in ("fp4", "int4")):
        return 4
    raise refusal(f"experts that {method.__name__} quantizes", "choose a format of 8 or 4 bits")


def experts_of(stored: StoredLayer, layer: Any, load: Load) -> Experts:
    """For a RoutedExperts, whose settings say all that vLLM's kernels would compute, in any family."""
    moe, activation = layer.moe_config, activation_of(layer.moe_config)
    experts = stored_experts(stored.checkpoint, stored.number, if_known=activation, if_unknown=activation)
    file, may_be_padded = stored.checkpoint.files[0], True
    if load.gguf is not None:  # Another model's narrower experts must not pass for ones that vLLM has padded.
        may_be_padded = experts.intermediate_size in stated_numbers(load.model_config.hf_text_config, SIZE_NAMES)
    source = f"layer {stored.number} of {file.parent if load.gguf is None else file}"
    check_sizes(experts, (moe.num_experts, moe.hidden_dim, moe.intermediate_size), source, padded=may_be_padded)
    return experts


def router_scales_of(model: Any, number: int) -> list[Any]:
    """Gemma 4's router scales each expert. From a GGUF file, hostmoe's layer does that itself."""
    pattern = rf"\blayers\.{number}\..*\bper_expert_scale$"
    scales = [parameter for name, parameter in model.named_parameters() if re.search(pattern, name)]
    if not scales:
        what = f"a GGUF file whose layer {number} includes scales of a router, which this model's does not have"
        raise refusal(what, "unset HOSTMOE_GGUF")
    return scales
