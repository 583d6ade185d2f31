"""The model that upstream SGLang is building, which may be the main one or a draft, and where its files are."""

import dataclasses
import functools
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from sglang.srt.configs.load_config import LoadConfig, LoadFormat
from sglang.srt.layers.moe.utils import is_draft_moe_model
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.runtime_context import get_model, get_parallel, get_server_args, get_spec

from .. import Checkpoint, Error
from .._drafts import KEEP_DRAFT_ON_GPU, Draft, StoredLayer, draft_place, else_on_gpu
from .._hub import model_folder
from .._runtimes import PlannedLoad, plan_model
from ._weights import open_checkpoint

DRAFT_FORMATS = (LoadFormat.AUTO, LoadFormat.SAFETENSORS, LoadFormat.FASTSAFETENSORS, LoadFormat.MISTRAL)


class Build:
    def __init__(self, model_config: Any, load_config: Any) -> None:
        self.model_config, self.load_config = model_config, load_config
        self.plans: list[Callable[[], PlannedLoad]] = []  # Once the model is built, each finds a layer's experts.
        # Some drafts are one model for each of their layers.
        self.draft_position: int = load_config.draft_model_idx or 0

    @functools.cached_property
    def folder(self) -> str:
        """Downloads the weights a little earlier than SGLang would, so that a refusal comes before they are read."""
        model, load = self.model_config, self.load_config
        if Path(model.model_path).exists():
            return str(model.model_path)
        files = LoadFormat.MISTRAL if load.load_format == LoadFormat.MISTRAL else LoadFormat.AUTO
        loader = DefaultModelLoader(
            LoadConfig(files, download_dir=load.download_dir, ignore_patterns=load.ignore_patterns)
        )
        found, *_ = loader._prepare_weights(model.model_path, model.revision, True, verify_checksum=False)
        # Even with a download_dir, SGLang takes weights that the hub's usual cache has already.
        snapshot = Path(found)
        return str(model_folder(model.model_path, revision=snapshot.name, download_dir=str(snapshot.parents[2])))

    @functools.cached_property
    def draft(self) -> Draft:
        return Draft(
            Checkpoint(self.folder),
            self.model_config.hf_config.architectures[0],
            is_head=get_spec().speculative_algorithm != "STANDALONE",
            is_in_main_files=self.model_config.model_path == get_model().model_path,
            main_layers=main_layers,
        )


current_build: ContextVar[Build | None] = ContextVar("current_build", default=None)
main_layers = 0  # SGLang builds the main model before its draft.


def build_model(initialize: Callable[..., Any], model_config: Any, load_config: Any, *others: Any, **named: Any) -> Any:
    """Runs around the building of a model, which is followed by the long wait for its weights."""
    global main_layers
    if not is_draft_moe_model():
        main_layers = model_config.num_hidden_layers
    build = Build(model_config, load_config)
    token = current_build.set(build)
    try:
        model = initialize(model_config, load_config, *others, **named)
    finally:
        current_build.reset(token)
    loads, build.plans = [plan() for plan in build.plans], []
    plan_model(loads, KEEP_DRAFT_ON_GPU if is_draft_moe_model() else "In SGLang, raise --kt-num-gpu-experts")
    return model


@dataclasses.dataclass
class Source:
    """SGLang's settings for one layer, and a function that finds its experts."""

    config: Any
    find: Callable[[], StoredLayer]
    is_models_own: bool = True


def main_source(config: Any) -> Source:
    build, path = current_build.get(), config.weight_path
    is_models_own = build is not None and path == build.model_config.model_path

    def find() -> StoredLayer:
        folder = build.folder if build is not None and is_models_own else path
        return StoredLayer(open_checkpoint(folder, config.method), config.layer_idx)

    return Source(config, find, is_models_own)


def count_experts(settings: Any) -> int:
    names = ("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts")
    return next((count for name in names if isinstance(count := getattr(settings, name, None), int)), 1)


def draft_source(config: Any) -> Source | None:
    """Returns where a draft's next layer finds its experts, or None to leave that layer on the GPU."""
    build = current_build.get()
    if build is None or draft_place() == "gpu":
        return None
    position, build.draft_position = build.draft_position, build.draft_position + 1
    goes_to_cpu = False
    with else_on_gpu():
        if get_parallel().tp_size != get_server_args().tp_size:
            raise Error("each rank runs this draft by itself, and only the first has workers", kind="unsupported")
        if build.load_config.load_format not in DRAFT_FORMATS:
            raise Error("this draft's loader reads the experts itself", kind="unsupported")
        goes_to_cpu = build.draft.goes_to_cpu(position, count_experts(build.model_config.hf_text_config))
    if not goes_to_cpu:
        return None
    # Deferred sums pass only between the main model's layers, which are known by their numbers.
    config = dataclasses.replace(config, layer_idx=0, max_deferred_experts_per_token=0)
    return Source(config, lambda: build.draft.stored_layer(position))
