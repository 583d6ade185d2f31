"""Loads a model without its experts, which then go from the files straight into hostmoe."""

import contextlib
import functools
import json
import os
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from .. import Activation, Error
from .._hub import EXPERT_TENSORS, INDEX, find_shards, link_model, shorter_index
from . import _adapters
from ._files import HUB_OPTIONS, find_file
from ._offload import free_weights, offload
from ._weights import is_experts_module


@contextlib.contextmanager
def without_experts() -> Iterator[None]:
    """Models that this thread builds meanwhile have no experts' weights, so that transformers reads none."""
    thread = threading.get_ident()

    def on_submodule(parent: Any, name: str, module: Any) -> None:
        if threading.get_ident() != thread:
            return
        if is_experts_module(module):
            free_weights(module)
        if isinstance(parent, transformers.PreTrainedModel):
            ignored = parent._keys_to_ignore_on_load_unexpected or ()
            parent._keys_to_ignore_on_load_unexpected = {*ignored, *EXPERT_TENSORS}

    with torch.nn.modules.module.register_module_module_registration_hook(on_submodule):
        yield


def shards_beside_experts(name: str | os.PathLike[str], hub_options: dict[str, Any]) -> dict[str, str] | None:
    """The model's index without the shards that hold only experts, or None if it has none of those."""
    index = find_file(name, INDEX, hub_options)
    if index is None or index.with_name("model.safetensors").exists():  # which transformers prefers
        return None
    return shorter_index(index)


def link_other_files(
    name: str | os.PathLike[str], shards: dict[str, str], hub_options: dict[str, Any], folder: Path
) -> None:
    """transformers fetches and opens every shard of an index, so it is given a folder with a shorter one."""
    find = functools.partial(find_file, name, hub_options=hub_options)
    files = find_shards(name, shards.values(), find)
    link_model(folder, shards, files, ("config.json", "generation_config.json"), find, INDEX)


def from_pretrained(
    name: str | os.PathLike[str],
    checkpoint: str | os.PathLike[str] | None = None,
    *,
    model_class: Any = transformers.AutoModelForCausalLM,
    offload_options: dict[str, Any] | None = None,
    quantize_bits: int | None = None,
    activation: Activation | None = None,
    **keywords: Any,
) -> Any:
    """Loads a model whose experts go straight from its files, or from `checkpoint`, into hostmoe.

    `keywords` go to `model_class.from_pretrained`, and `activation` and `offload_options` to offload().
    """
    if keywords.get("gguf_file") is not None:
        raise Error(
            "with gguf_file, transformers would decode all the experts to floats: name the original model, and give "
            "the GGUF file as `checkpoint`",
            kind="unsupported",
        )
    hub_options = {key: keywords[key] for key in HUB_OPTIONS if key in keywords}
    base, base_options = name, hub_options
    adapter_options = hub_options | {
        key: value for key, value in (keywords.get("adapter_kwargs") or {}).items() if key in HUB_OPTIONS
    }
    adapter = find_file(name, "adapter_config.json", adapter_options)
    if adapter is not None:
        _adapters.check_saved(name, adapter_options)
        if not transformers.utils.is_peft_available():
            raise Error(f"{name} is an adapter, which needs the peft package", kind="unsupported")
        if find_file(name, "config.json", hub_options) is None:
            base = json.loads(adapter.read_bytes()).get("base_model_name_or_path") or name
            base_options = {key: value for key, value in hub_options.items() if key not in ("revision", "subfolder")}
    config = find_file(base, "config.json", base_options)
    if config is None:
        raise Error(f"{base} has no config.json", kind="bad_file")

    # With a GPU, these quantizers would replace the experts' modules. The few other weights become floats.
    method = (json.loads(config.read_bytes()).get("quantization_config") or {}).get("quant_method")
    if method in ("fp8", "mxfp4"):
        quantizer = transformers.FineGrainedFP8Config if method == "fp8" else transformers.Mxfp4Config
        keywords.setdefault("quantization_config", quantizer(dequantize=True))
    # These would look for further files in the folder that stands in for the model's.
    needs_own_folder = any(
        keywords.get(key) for key in ("trust_remote_code", "variant", "adapter_name", "adapter_kwargs")
    )
    shards = None if checkpoint is None or needs_own_folder else shards_beside_experts(base, base_options)
    keywords = {key: value for key, value in keywords.items() if key not in hub_options}
    with tempfile.TemporaryDirectory() as folder, without_experts():
        if shards is None:
            model = model_class.from_pretrained(name, experts_implementation="hostmoe", **hub_options, **keywords)
        else:
            link_other_files(base, shards, base_options, Path(folder))
            model = model_class.from_pretrained(folder, experts_implementation="hostmoe", **keywords)
            model.name_or_path = model.config.name_or_path = os.fspath(base)
            if adapter is not None:
                model.load_adapter(os.fspath(name), adapter_kwargs=hub_options)
    options = {"quantize_bits": quantize_bits, "activation": activation, **(offload_options or {})}
    offload(model, checkpoint or config.parent, **options)
    return model
