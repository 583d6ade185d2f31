"""The model that vLLM is loading, which may be the main one or a draft."""

import functools
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from vllm.compilation import backends
from vllm.model_executor.model_loader.weight_utils import maybe_download_from_modelscope

from .. import Checkpoint
from .._drafts import Draft
from .._hub import model_folder

# These models' loaders fail for any parameter that the files do not fill.
STRICT_ARCHITECTURES = ("MistralLarge4For", "HYV4Flash")
LOAD_FORMATS = ("auto", "hf", "mistral", "safetensors")


def is_strict(model_config: Any) -> bool:
    parts = model_config.hf_config, model_config.hf_text_config
    return any(name.startswith(STRICT_ARCHITECTURES) for part in parts for name in part.architectures or ())


def is_building_draft() -> bool:
    return bool(backends.model_tag != "backbone")


class Load:
    def __init__(self, loader: Any, config: Any, model_config: Any) -> None:
        self.loader, self.config, self.model_config = loader, config, model_config
        self.is_draft = is_building_draft()
        self._is_head = backends.model_tag != "draft_model"
        self.numbers: set[int] = set()  # These are the main model's layers that hostmoe takes.
        self.draft_layers = 0  # So many of the draft's layers with experts have been built.

    @functools.cached_property
    def checkpoint(self) -> Checkpoint:
        """Downloads the weights a little earlier than vLLM would, so that a refusal comes before they are read."""
        model = self.model_config
        self.loader.download_model(model)
        name = maybe_download_from_modelscope(model.model, model.revision) or model.model
        return Checkpoint(model_folder(name, model.revision, self.loader.load_config.download_dir))

    @functools.cached_property
    def draft(self) -> Draft:
        main = self.config.model_config
        return Draft(
            self.checkpoint,
            self.model_config.architecture,
            is_head=self._is_head,
            is_in_main_files=self.model_config.model == main.model,
            main_layers=main.get_total_num_hidden_layers(),
        )

    def without_our_experts(self, weights: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
        for name, tensor in weights:
            match = re.match(r"(?:model\.|language_model\.)*layers\.(\d+)\.(?:\w+\.)?experts\.", name)
            if match is None or int(match[1]) not in self.numbers:
                yield name, tensor


current_load: ContextVar[Load | None] = ContextVar("current_load", default=None)


@contextmanager
def loading(loader: Any, config: Any, model_config: Any) -> Iterator[Load]:
    load = Load(loader, config, model_config)
    token, hides_experts = current_load.set(load), is_strict(model_config)
    if hides_experts:  # Such a model gets no placeholders, and so must not meet their tensors either.
        all_weights = loader.get_all_weights
        loader.get_all_weights = lambda *arguments: load.without_our_experts(all_weights(*arguments))
    try:
        yield load
    finally:
        current_load.reset(token)
        if hides_experts:
            del loader.get_all_weights
