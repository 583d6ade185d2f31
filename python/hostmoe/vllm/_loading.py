"""The model that vLLM is loading, which may be the main one or a draft."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from vllm import envs
from vllm.compilation import backends
from vllm.model_executor.model_loader.weight_utils import maybe_download_from_modelscope
from vllm.transformers_utils.repo_utils import list_filtered_repo_files

from .. import Checkpoint
from .._core import _setting
from .._drafts import Draft
from .._gguf import gguf_setting, open_gguf
from .._hub import INDEX, MISTRAL_INDEX, NeededShards, is_unread_expert, model_folder, needed_shards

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
        self.gguf = None if self.is_draft else gguf_setting()
        self.router_scales: list[Any] = []  # The experts from the GGUF file apply these parameters themselves.

    def may_lack_experts(self) -> bool:
        if gguf_setting() is None or _setting("HOSTMOE_VLLM_LAYERS") is not None:
            return False
        model = self.model_config.model
        if self.is_draft and not (self._is_head and model == self.config.model_config.model):
            return False
        can_be_found = Path(model).is_dir() or not envs.VLLM_USE_MODELSCOPE
        return can_be_found and self.loader.load_config.load_format in LOAD_FORMATS

    @functools.cached_property
    def shards(self) -> NeededShards | None:
        """It is None unless a GGUF file makes some of the model's shards needless."""
        if not self.may_lack_experts():
            return None
        model, revision, settings = self.model_config.model, self.model_config.revision, self.loader.load_config
        is_mistrals = settings.load_format == "mistral" or (
            settings.load_format == "auto"
            and list_filtered_repo_files(model, allow_patterns=["consolidated*.safetensors"], revision=revision)
        )
        main_layers = self.config.model_config.get_total_num_hidden_layers()
        is_unread = functools.partial(is_unread_expert, main_layers=main_layers, by_head=self.is_draft)
        return needed_shards(model, revision, settings.download_dir, MISTRAL_INDEX if is_mistrals else INDEX, is_unread)

    def prepare_weights(
        self,
        as_usual: Callable[..., Any],
        model_name_or_path: str,
        subfolder: str | None,
        revision: str | None,
        fall_back_to_pt: bool,
        allow_patterns_overrides: list[str] | None,
    ) -> Any:
        """vLLM's own would fetch every shard, and fail without one."""
        is_whole_model = model_name_or_path == self.model_config.model and not (subfolder or allow_patterns_overrides)
        if is_whole_model and (shards := self.shards):
            return str(shards.index.parent), shards.paths(), True, shards.index.name
        return as_usual(model_name_or_path, subfolder, revision, fall_back_to_pt, allow_patterns_overrides)

    @functools.cached_property
    def checkpoint(self) -> Checkpoint:
        """Downloads the weights a little earlier than vLLM would, so that a refusal comes before they are read."""
        if self.gguf is not None:
            return open_gguf(self.gguf)
        if self.is_draft and self.shards is not None:
            return self.shards.checkpoint()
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
    with ExitStack() as undo:
        undo.callback(current_load.reset, current_load.set(load))
        if is_strict(model_config):  # Such a model gets no placeholders, and so must not meet their tensors either.
            all_weights = loader.get_all_weights
            loader.get_all_weights = lambda *arguments: load.without_our_experts(all_weights(*arguments))
            undo.callback(delattr, loader, "get_all_weights")
        if load.may_lack_experts():
            loader._prepare_weights = functools.partial(load.prepare_weights, loader._prepare_weights)
            undo.callback(delattr, loader, "_prepare_weights")
        yield load
