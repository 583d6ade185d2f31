"""Finds the router that lies beside an experts module. It serves only for guesses, so finding none is no error."""

import weakref
from typing import Any

import torch

from .. import Router
from ._weights import is_experts_module, sizes_of

SCORE_BIASES = ("e_score_correction_bias", "expert_bias", "router_bias")

_blocks: weakref.WeakKeyDictionary[torch.nn.Module, weakref.ref[torch.nn.Module]] = weakref.WeakKeyDictionary()


def note_blocks() -> None:
    """transformers calls us with the experts module alone, and a module does not know what holds it."""

    def on_submodule(parent: torch.nn.Module, name: str, module: torch.nn.Module | None) -> None:
        if module is not None and is_experts_module(module):
            _blocks[module] = weakref.ref(parent)

    torch.nn.modules.module.register_module_module_registration_hook(on_submodule)


def block_of(module: torch.nn.Module) -> torch.nn.Module | None:
    return _blocks[module]() if module in _blocks else None


def router_in(block: torch.nn.Module | None, module: Any) -> Router | None:
    """It copies the router's tensors, which may be on the GPU."""
    if block is None:
        return None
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
