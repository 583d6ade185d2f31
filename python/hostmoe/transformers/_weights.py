"""The weights of an experts module of transformers."""

from typing import Any

import torch

from .. import Activation, Error, Experts, Projection, Router
from ._activation import activation_of


def is_experts_module(module: torch.nn.Module) -> bool:
    """Whether `use_experts_implementation` has decorated its class."""
    return all(hasattr(module, name) for name in ("is_concatenated", "is_transposed", "has_gate", "down_proj"))


def weight_names(module: Any) -> list[str]:
    names = ["gate_up_proj" if module.has_gate else "up_proj", "down_proj"]
    return names + [f"{name}_bias" for name in names if module.has_bias]


def sizes_of(module: Any) -> tuple[int, int, int]:
    """The expert count, the hidden size and the intermediate size."""
    count, rows, columns = module.down_proj.shape
    return (count, columns, rows) if module.is_transposed else (count, rows, columns)


def describe(module: Any, module_name: str, stated: Activation | None = None, router: Router | None = None) -> Experts:
    """It copies only biases, and what is transposed or not on the CPU."""

    def tensor(name: str) -> torch.Tensor:
        found: torch.Tensor = getattr(module, name).detach()
        if found.is_meta or found.numel() == 0:
            raise Error(f"{type(module).__name__}.{name} holds no weights", kind="invalid_argument")
        if found.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise Error(
                f"{type(module).__name__}.{name} is {found.dtype}, not float32, float16 or bfloat16", kind="unsupported"
            )
        return found.cpu()

    def projections(name: str, *row_ranges: slice) -> list[Projection]:
        weights = tensor(name).mT if module.is_transposed else tensor(name)
        bias = tensor(f"{name}_bias").float() if module.has_bias else None
        if weights.stride(-1) != 1:
            weights = weights.contiguous()
        return [
            Projection(weights[:, rows], bias=None if bias is None else bias[:, rows].contiguous())
            for rows in row_ranges
        ]

    width = sizes_of(module)[2]
    activation = activation_of(module, width, stated)
    (down,) = projections("down_proj", slice(None))
    if not module.has_gate:
        (up,) = projections("up_proj", slice(None))
        return Experts(None, up, down, activation=activation, router=router, name=module_name)
    halves = (slice(width), slice(width, None)) if module.is_concatenated else (slice(0, None, 2), slice(1, None, 2))
    gate, up = projections("gate_up_proj", *halves)
    return Experts(gate, up, down, activation=activation, router=router, name=module_name)
