"""hostmoe computes only a module's own weights, so a PEFT adapter on the experts would be dropped."""

import os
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


def guard_against_loading(model: Any) -> None:
    """The reference is weak, since a cycle would keep the model's layers alive until a collection."""
    stock = type(model).load_adapter
    reference = weakref.ref(model)

    def load_adapter(peft_model_id: str | None = None, *arguments: Any, **keywords: Any) -> Any:
        if peft_model_id is not None:
            check_saved(peft_model_id, {key: keywords[key] for key in HUB_OPTIONS if key in keywords})
        check_weights(keywords.get("adapter_state_dict") or (), "that was given")
        return stock(reference(), peft_model_id, *arguments, **keywords)

    model.load_adapter = load_adapter
