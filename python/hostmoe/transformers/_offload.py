"""Moves a model's experts into hostmoe, so that their weights are held once."""

import os
import re
from typing import Any

import torch

from .. import Activation, Backend, Checkpoint, Error, Experts
from .._backend import progress_bar
from .._gguf import check_other_weights, is_hub_file
from .._runtimes import PlannedLoad, announce, check_sizes, log, plan_model, stored_experts
from ..distributed import ShardedLayer
from . import _adapters
from ._activation import activation_of
from ._gpu import ModelTiers
from ._hook import Offloaded, default_backend
from ._in_place import end_offloading
from ._router import router_in
from ._saving import guard_against_saving
from ._weights import describe, is_experts_module, sizes_of, weight_names


def free_weights(module: Any) -> None:
    """Leaves tensors on the meta device that are no parameters: models read their shapes, and .to() skips them."""
    for name in weight_names(module):
        placeholder = torch.empty_like(getattr(module, name), device="meta")
        delattr(module, name)
        setattr(module, name, placeholder)


def experts_in(checkpoint: Checkpoint, modules: dict[str, Any], stated: Activation | None) -> dict[str, Experts]:
    """Finds each module's experts in the files, so that all are checked before anything is freed."""
    found = {}
    layers = {name: re.findall(r"\blayers\.(\d+)\.", name) for name in modules}
    if any(len(numbers) != 1 for numbers in layers.values()) or len({*map(tuple, layers.values())}) < len(layers):
        raise Error(
            "the model's experts are not one to a numbered layer, so a checkpoint's cannot be matched to them",
            kind="unsupported",
        )
    for name, module in modules.items():
        layer, sizes = int(layers[name][0]), sizes_of(module)
        if stated is not None:
            found[name] = checkpoint.experts(layer, stated)
        else:
            # transformers converts a family's tensors while it loads them, so in a family that we do not know, the
            # module says nothing reliable about the files.
            found[name] = stored_experts(checkpoint, layer, if_known=activation_of(module, sizes[2]))
        check_sizes(found[name], sizes, f"layer {layer} of {checkpoint.files[0]}")
    return found


def drop_router_scale(model: Any, experts_name: str) -> None:
    """Gemma 4's router scales each expert. From a GGUF file, the layer does that itself."""
    router = getattr(model.get_submodule(experts_name.rpartition(".")[0]), "router", None)
    if hasattr(router, "per_expert_scale"):
        router.per_expert_scale.data.fill_(1)  # type: ignore[union-attr]


def require_hostmoe(module: Any, arguments: object) -> None:
    _adapters.check_module(module)
    if module.config._experts_implementation != "hostmoe":
        raise Error(
            "hostmoe holds this model's experts, so no other experts_implementation can run them",
            kind="invalid_argument",
        )


def offload(
    model: Any,
    checkpoint: str | os.PathLike[str] | None = None,
    *,
    backend: Backend | None = None,
    group: torch.distributed.ProcessGroup | None = None,
    activation: Activation | None = None,
    **options: Any,
) -> None:
    """Packs a model's experts, frees the originals, and selects hostmoe for them.

    With `checkpoint`, a GGUF file or a folder, the weights come from there. With `group`, each rank holds a share.
    `activation` replaces the modules' own, and lets a checkpoint of an unknown architecture be read.
    `options` go to Backend.load, such as `quantize_bits=8`. If it is interrupted, the model still works.
    """
    modules = {name: module for name, module in model.named_modules() if is_experts_module(module)}
    if not modules:
        raise Error(
            f"{type(model).__name__} has no experts that use transformers' experts_implementation", kind="unsupported"
        )
    modules = {name: each for name, each in modules.items() if not isinstance(getattr(each, "_hostmoe", 0), Offloaded)}
    if not modules:
        raise Error("this model's experts are offloaded already", kind="invalid_argument")
    if len(options.get("left_out", ())) > 0:
        raise Error(
            "with left_out, nothing would compute those experts: to share them out, pass a `group`",
            kind="invalid_argument",
        )
    _adapters.check_model(model, modules)
    for module in modules.values():
        activation_of(module, sizes_of(module)[2], activation)
    source = None if checkpoint is None else Checkpoint(checkpoint)
    if source is not None and not is_hub_file(source.files[0]):
        check_other_weights(model.config)
    stored = {} if source is None else experts_in(source, modules, activation)
    backend = backend or default_backend()
    if devices := {each.device.type for module in modules.values() for each in module.parameters()}:
        # Where freeing the modules' weights makes room, each layer needs room only for itself.
        options.setdefault("model_layers", 1 if stored and devices == {"cpu"} else len(modules))
    elif options.get("check_memory", True):
        ranks = 1 if group is None else group.size()
        loads = [PlannedLoad(backend, experts, experts.count // ranks, options) for experts in stored.values()]
        plan_model(loads, "In transformers, quantize to fewer bits, or leave the layout and quantize_bits unset")
    options.setdefault("progress", lambda done, total: None)

    layers = []
    # The GPU's kernel would compute the module's own activation, and all of the experts.
    tiers = ModelTiers(model.config) if group is None and activation is None else None
    with progress_bar("Packing experts", "layer") as report:
        for done, (name, module) in enumerate(modules.items(), 1):
            end_offloading(module)
            block = model.get_submodule(name.rpartition(".")[0])
            experts = (
                describe(module, name, activation, router_in(block, module)) if source is None else stored.pop(name)
            )
            sharded = None if group is None else ShardedLayer(backend, experts, group=group, **options)
            layers.append(backend.load(experts, **options) if sharded is None else sharded.local)
            module._hostmoe = Offloaded(backend, sharded or layers[-1], tiers)
            if tiers is not None:
                tiers.add(layers[-1], module, block)
            if experts.includes_router_scales:
                drop_router_scale(model, name)
            del experts
            module.config._experts_implementation = "hostmoe"
            guard_against_saving(model, name)
            module.register_forward_pre_hook(require_hostmoe)
            free_weights(module)
            report(done, len(modules))
    model.set_experts_implementation("hostmoe")
    _adapters.guard(model)
    announce(log.warning, backend, layers)  # Without a server to set up logging, nothing less than a warning shows.
