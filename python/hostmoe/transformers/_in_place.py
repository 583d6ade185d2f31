"""Makes a module's own tensors ones that the CPU can compute from, without changing their values or shapes."""

from typing import Any

import torch

from ._weights import weight_names


def end_offloading(module: Any) -> None:
    """accelerate would copy the weights that it keeps on the host to the GPU for each call, as new parameters."""
    hook = getattr(module, "_hf_hook", None)
    for each in getattr(hook, "hooks", [hook]):
        if getattr(each, "offload", False):
            each.offload = False
            for name, loaded in list(module.named_parameters(recurse=False)):
                kept = each.weights_map[name].detach().to(loaded.dtype)
                setattr(module, name, torch.nn.Parameter(kept, loaded.requires_grad))


def rows_of(module: Any, weights: torch.Tensor) -> torch.Tensor:
    """A view in which each output has a row."""
    return weights.mT if module.is_transposed and weights.dim() == 3 else weights


def bring_to_cpu(module: Any) -> None:
    """As Module.to does, it gives a parameter other memory and frees the old."""
    # The module may be used outside inference mode later, unless it was made in it.
    with torch.inference_mode(module.down_proj.is_inference()), torch.no_grad():
        end_offloading(module)
        for name in weight_names(module):
            weights = getattr(module, name)
            rows = rows_of(module, weights.data)
            if not weights.is_meta and not (rows.is_cpu and rows.is_contiguous()):
                weights.data = rows_of(module, rows.contiguous().cpu())
