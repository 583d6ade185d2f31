"""Finds the router that lies beside an experts module. It serves only for guesses, so finding none is no error."""

from typing import Any

import torch

from .. import Router
from ._weights import sizes_of

SCORE_BIASES = ("e_score_correction_bias", "expert_bias", "router_bias")


def router_in(block: torch.nn.Module, module: Any) -> Router | None:
    """It copies the router's tensors, which may be on the GPU."""
    count, hidden, _ = sizes_of(module)
    tensors = {
        name: tensor
        for name, tensor in (*block.named_parameters(), *block.named_buffers())
        if (name.startswith(("gate.", "router.")) or name in SCORE_BIASES)
        and type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.dtype in (torch.float32, torch.float16, torch.bfloat16)
        and not tensor.is_meta
    }
    for name, weights in tensors.items():
        if name.endswith(".weight") and weights.shape[1:] == (hidden,) and len(weights) >= count:
            biases = {key: each.detach().float().cpu() for key, each in tensors.items() if each.numel() == len(weights)}
            bias = biases.get(name.removesuffix("weight") + "bias")
            score_bias = next((each.flatten() for key, each in biases.items() if key.endswith(SCORE_BIASES)), None)
            return Router(weights.detach().cpu().contiguous(), bias=bias, score_bias=score_bias)
    return None
