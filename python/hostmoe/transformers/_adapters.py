"""hostmoe computes only a module's own weights, so a PEFT adapter on the experts would be dropped."""

import os
import re
import weakref
from collections.abc import Iterable
from typing import Any, NoReturn

import safetensors
import torch

from .. import Error
from ._files import HUB_OPTIONS, find_file


def refuse(what: str) -> NoReturn:
    raise Error(
        f"{what} changes the experts, which hostmoe would ignore: merge it first, as with PEFT's merge_and_unload(), "
        "and use or save the merged model",
        kind="unsupported",
    )


def check_module(module: Any) -> None:
    """While it runs, PEFT makes a module's weights the result of a function."""
    if torch.nn.utils.parametrize.is_parametrized(module):
        refuse("an adapter or another parametrization")


def check_model(model: Any, experts_names: Iterable[str]) -> None:
    for name in experts_names:
        check_module(model.get_submodule(name))
        if name.endswith(".base_layer"):
            refuse("the model's adapter")


def check_weights(names: Iterable[str], adapter: object) -> None:
    if any(".experts." in name for name in names):
        refuse(f"the adapter {adapter}")


def check_saved(name: str | os.PathLike[str], hub_options: dict[str, Any]) -> None:
    if file := find_file(name, "adapter_model.safetensors", hub_options):
        with safetensors.safe_open(file, "pt") as opened:
            check_weights(opened.keys(), name)
    elif file := find_file(name, "adapter_model.bin", hub_options):
        check_weights(torch.load(file, "meta", weights_only=True), name)


class GuardedLoader:
    """Stands for a model's load_adapter. Its reference is weak, or the model's layers would outlive it."""

    def __init__(self, model: Any) -> None:
        self._model = weakref.ref(model)

    def __call__(self, peft_model_id: str | None = None, *arguments: Any, **keywords: Any) -> Any:
        options = {**keywords, **(keywords.get("download_kwargs") or {}), **(keywords.get("adapter_kwargs") or {})}
        if peft_model_id is not None:
            check_saved(peft_model_id, {key: options[key] for key in HUB_OPTIONS if key in options})
        check_weights(keywords.get("adapter_state_dict") or (), "that was given")
        model: Any = self._model()
        return type(model).load_adapter(model, peft_model_id, *arguments, **keywords)

    def __deepcopy__(self, memo: dict[int, Any]) -> "GuardedLoader":
        return GuardedLoader(memo.get(id(self._model()), self._model()))


def check_configs(model: Any, arguments: object) -> None:
    """A hook for each call. PEFT wraps a model without asking it, and only warns that the experts' weights are gone."""
    for name, config in getattr(model, "peft_config", {}).items():
        targets = getattr(config, "target_parameters", None) or ()
        if any(re.search(r"experts\.|^(gate_up|up|down)_proj$", target) for target in targets):
            refuse(f"the adapter '{name}'")


def guard(model: Any) -> None:
    """For a model that has no experts' weights any more."""
    if hasattr(type(model), "load_adapter"):
        model.load_adapter = GuardedLoader(model)
    model.register_forward_pre_hook(check_configs)
