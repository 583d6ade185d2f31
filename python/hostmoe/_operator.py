"""The operator `hostmoe::experts`, which stands for a layer's experts in a compiled graph.

PyTorch's compiler cannot trace into hostmoe, and an operator takes only tensors and plain values. So a graph names its
layer by two strings. It can then also be cached, and run in another process.
"""

from collections.abc import Callable

import torch

# By runtime, a function from the name of one of its layers to the function that computes that layer.
finders: dict[str, Callable[[str], Callable[..., torch.Tensor]]] = {}


@torch.library.custom_op("hostmoe::experts", mutates_args=())
def experts(states: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, runtime: str, layer: str) -> torch.Tensor:
    return finders[runtime](layer)(states, ids, weights)


@experts.register_fake
def _(states: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, runtime: str, layer: str) -> torch.Tensor:
    return states.new_empty(states.shape)
