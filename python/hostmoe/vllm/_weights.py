"""Finds one of vLLM's layers of experts in the model's files."""

import logging
import math
from typing import Any

import torch
from vllm.model_executor.layers.quantization.online.base import OnlineQuantizationConfig

from .. import Activation, Error, Experts
from .._drafts import StoredLayer
from ._settings import refusal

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


def bits_asked_for(layer: Any) -> int:
    """The size to which vLLM would round this layer's float experts while it loads them, or 0."""
    config = layer.quant_config
    if config is not None and config.get_name() == "experts_int8":
        return 8
    if not isinstance(config, OnlineQuantizationConfig):
        config = getattr(config, "online_quantization_config", None)
    target = config and config.resolve_quant_method_cls(type(layer), layer.layer_name)
    if not target:
        return 0
    *_, specification, method = target
    if specification.weight.dtype in (torch.float8_e4m3fn, torch.int8):
        return 8
    if any(name in method.__name__.lower() for name in ("fp4", "int4")):
        return 4
    raise refusal(f"experts that {method.__name__} quantizes", "choose a format of 8 or 4 bits")


def terms_of(activation: Activation) -> tuple[str, float, float]:
    return activation.kind, activation.limit, activation.alpha


def stored_experts(stored: StoredLayer, layer: Any) -> Experts:
    """The experts of vLLM's RoutedExperts `layer`, whose settings state the activation."""
    checkpoint, number, moe = stored.checkpoint, stored.number, layer.moe_config
    activation = activation_of(moe)
    try:
        # Stating the activation at once would also admit the families that hostmoe knows it cannot compute.
        experts = checkpoint.experts(number)
    except Error as error:
        if error.kind != "unknown_architecture":
            raise
        if number == checkpoint.layers[0]:
            logging.getLogger("hostmoe").warning(
                "hostmoe does not know this architecture, and takes vLLM's word for it"
            )
        experts = checkpoint.experts(number, activation)
    if terms_of(experts.activation) != terms_of(activation):
        experts = checkpoint.experts(number, activation)

    found = experts.count, experts.hidden_size, experts.intermediate_size
    wanted = moe.num_experts, moe.hidden_dim, moe.intermediate_size
    # Some models pad the intermediate size with zeros, so that it divides among the ranks.
    if found[:2] != wanted[:2] or found[2] > wanted[2]:
        raise Error(
            f"layer {number} of {checkpoint.files[0].parent}: the expert count, hidden size and intermediate size are "
            f"{found}, but vLLM's {layer.layer_name} has {wanted}",
            kind="invalid_argument",
        )
    return experts
