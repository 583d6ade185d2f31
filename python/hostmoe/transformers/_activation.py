"""Recognizes a module's activation by what it computes, since no attribute says which it is."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.functional import gelu, relu, silu

from .. import Activation, Error


def numbers(module: Any, *names: str) -> list[float]:
    values = (getattr(module, name, None) for name in names)
    return [float(value) for value in values if isinstance(value, int | float) and value > 0]


def candidates(module: Any, gate: torch.Tensor, up: torch.Tensor) -> Iterator[tuple[Activation, torch.Tensor]]:
    """Each activation that it might be, and that one's values."""
    if not module.has_gate:
        yield Activation("relu2"), relu(up) ** 2
        yield Activation("relu"), relu(up)
        yield Activation("silu"), silu(up)
        yield Activation("gelu"), gelu(up, approximate="tanh")
        yield Activation("gelu_erf"), gelu(up)
        return
    yield Activation("geglu"), gelu(gate, approximate="tanh") * up
    yield Activation("geglu_erf"), gelu(gate) * up
    yield Activation("reglu"), relu(gate) * up
    caps = {cap for part in module.modules() for cap in numbers(part, "softcap", "beta", "linear_beta")}
    for alpha, limit in itertools.product(caps, caps):
        values = alpha * torch.tanh(gate / alpha) * torch.sigmoid(gate) * limit * torch.tanh(up / limit)
        yield Activation("situ", limit=limit, alpha=alpha), values
    for limit in [math.inf, *numbers(module, "limit", "swiglu_limit")]:
        low_gate, small_up = gate.clamp(max=limit), up.clamp(-limit, limit)
        yield Activation("swiglu", limit=limit), silu(low_gate) * small_up
        yield Activation("swiglu_capped", limit=limit), silu(gate).clamp(max=limit) * small_up
        for alpha in numbers(module, "alpha", "swiglu_alpha"):
            values = low_gate * torch.sigmoid(alpha * low_gate) * (small_up + 1)
            yield Activation("swiglu_oai", limit=limit, alpha=alpha), values


def activation_of(module: Any, width: int, stated: Activation | None = None) -> Activation:
    name = type(module).__name__
    if getattr(module, "has_post_expert_norm", False):
        raise Error(f"{name} normalizes each expert's output, which hostmoe does not compute", kind="unsupported")
    if stated is not None:
        return stated
    # Dense where the curves bend, and far beyond any clamp.
    axis = torch.linspace(-11, 11, 89, dtype=torch.float32, device="cpu").sinh()
    pairs = torch.cartesian_prod(axis, axis)
    rows = torch.arange(-(-len(pairs) // width) * width, device="cpu") % len(pairs)
    gate, up = pairs[rows].view(-1, width, 2).unbind(-1)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        if not module.has_gate:
            actual = module.act_fn(up.clone())
        elif module.is_concatenated:
            actual = module._apply_gate(torch.cat([gate, up], -1))
        else:
            actual = module._apply_gate(torch.stack([gate, up], -1).flatten(-2))
        for activation, values in candidates(module, gate, up):
            # Room for float32's rounding, but not for the exact GELU in place of its tanh form.
            if ((actual - values).abs() <= 1e-5 * (values.abs() + up.abs() + 1)).all():
                return activation
    raise Error(
        f"{name} has an activation that hostmoe does not compute ({getattr(module, 'act_fn', 'its own')}): "
        "use another experts_implementation",
        kind="unsupported",
    )
