"""Finds one of vLLM's layers of experts in the model's files."""

import functools
import logging
import math
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from vllm.model_executor.model_loader.weight_utils import maybe_download_from_modelscope

from .. import Activation, Checkpoint, Error, Experts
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


@functools.lru_cache(maxsize=1)  # Every layer asks for the same.
def open_checkpoint(model: str, revision: str | None, download_dir: str | None) -> Checkpoint:
    """By now vLLM has downloaded the weights, but `download_dir` lacks the configuration that belongs beside them."""
    folder = Path(maybe_download_from_modelscope(model, revision) or model)
    if not folder.is_dir():
        folder = Path(hf_hub_download(model, "config.json", revision=revision, cache_dir=download_dir)).parent
    return Checkpoint(folder)


def terms_of(activation: Activation) -> tuple[str, float, float]:
    return activation.kind, activation.limit, activation.alpha


def stored_experts(config: Any, layer: Any, number: int) -> Experts:
    """The experts of vLLM's RoutedExperts `layer`, which has that number in the checkpoint."""
    model, moe = config.model_config, layer.moe_config
    checkpoint = open_checkpoint(model.model, model.revision, config.load_config.download_dir)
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
            f"layer {number} of {model.model}: the expert count, hidden size and intermediate size are {found}, "
            f"but vLLM's {layer.layer_name} has {wanted}",
            kind="invalid_argument",
        )
    return experts
