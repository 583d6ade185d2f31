"""The model that upstream SGLang is building, which may be the main one or a draft, and where its files are."""

import dataclasses
import functools
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from sglang.srt.configs.load_config import LoadConfig, LoadFormat
from sglang.srt.layers.moe.utils import is_draft_moe_model
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.runtime_context import get_exec, get_model, get_parallel, get_server_args, get_spec
from sglang.srt.utils import get_bool_env_var

from .. import Checkpoint, Error
from .._drafts import KEEP_DRAFT_ON_GPU, Draft, StoredLayer, draft_place, else_on_gpu
from .._gguf import check_layers, check_other_weights
from .._hub import INDEX, MISTRAL_INDEX, NeededShards, is_unread_expert, model_folder, needed_shards
from .._runtimes import PlannedLoad, plan_model
from ._weights import is_gguf, open_checkpoint

SAFETENSORS_FORMATS = (LoadFormat.AUTO, LoadFormat.SAFETENSORS, LoadFormat.FASTSAFETENSORS, LoadFormat.MISTRAL)


class Build:
    def __init__(self, model_config: Any, load_config: Any) -> None:
        self.model_config, self.load_config = model_config, load_config
        self.plans: list[Callable[[], PlannedLoad]] = []  # Once the model is built, each finds a layer's experts.
        # Some drafts are one model for each of their layers.
        self.draft_position: int = load_config.draft_model_idx or 0
        self.is_draft: bool = is_draft_moe_model()
        self.numbers: set[int] = set()  # These are the main model's layers that hostmoe takes.

    @property
    def is_head(self) -> bool:
        return bool(get_spec().speculative_algorithm != "STANDALONE")

    @functools.cached_property
    def shards(self) -> NeededShards | None:
        """It is None unless a GGUF file makes some of the model's shards needless."""
        model, load = self.model_config, self.load_config
        if model.model_path != model_without_experts or (self.is_draft and not self.is_head):
            return None
        is_local = Path(model.model_path).is_dir()
        if load.load_format not in SAFETENSORS_FORMATS or (get_bool_env_var("SGLANG_USE_MODELSCOPE") and not is_local):
            return None
        if get_model().model_checksum is not None:  # It covers every file.
            return None
        index = MISTRAL_INDEX if load.load_format == LoadFormat.MISTRAL else INDEX
        is_unread = functools.partial(is_unread_expert, main_layers=main_layers, by_head=self.is_draft)
        if load.download_dir and not is_local:  # SGLang takes weights that the hub's usual cache has already.
            with suppress(Error):
                if found := needed_shards(model.model_path, model.revision, None, index, is_unread, may_fetch=False):
                    return found
        found = needed_shards(model.model_path, model.revision, load.download_dir, index, is_unread)
        if found is not None and self.is_draft:
            found.find("mtp.safetensors")  # SGLang adds this file, which the index of some GLM models leaves out.
        return found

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
            Checkpoint(self.folder) if self.shards is None else self.shards.checkpoint(),
            self.model_config.hf_config.architectures[0],
            is_head=self.is_head,
            is_in_main_files=self.model_config.model_path == get_model().model_path,
            main_layers=main_layers,
        )


current_build: ContextVar[Build | None] = ContextVar("current_build", default=None)
main_layers = 0  # SGLang builds the main model before its draft.
model_without_experts: str | None = None  # It is the main model's path, if all of its experts come from a GGUF file.
latest_build: Build | None = None  # SGLang reads a model's files after it has built it, and before it builds another.


def prepare_weights(
    as_usual: Callable[..., Any],
    loader: Any,
    model_name_or_path: str,
    revision: str | None,
    fall_back_to_pt: bool,
    allow_patterns_overrides: list[str] | None = None,
    safetensors_index_file: str | None = INDEX,
    **named: Any,
) -> Any:
    """Runs around SGLang's search for a model's files, which would fetch every shard, and fail without one."""
    build, is_whole_model = latest_build, allow_patterns_overrides is None and safetensors_index_file == INDEX
    if build and is_whole_model and model_name_or_path == build.model_config.model_path and build.shards:
        return str(build.shards.index.parent), build.shards.paths(), True
    return as_usual(
        loader, model_name_or_path, revision, fall_back_to_pt, allow_patterns_overrides, safetensors_index_file, **named
    )


def has_gguf(build: Build) -> bool:
    path, method = get_exec().moe.kt_weight_path, get_exec().moe.kt_method
    return not build.is_draft and path not in (None, build.model_config.model_path) and is_gguf(path, method)


def check_gguf(build: Build) -> None:
    settings, model, parallel = get_exec().moe, build.model_config, get_parallel()
    check_other_weights(model.hf_config)
    if parallel.tp_rank == 0:
        numbers = build.numbers if parallel.pp_size == 1 else range(main_layers)
        gguf = open_checkpoint(settings.kt_weight_path, settings.kt_method)
        check_layers(gguf, numbers, main_layers, model.hf_text_config)


def build_model(initialize: Callable[..., Any], model_config: Any, load_config: Any, *others: Any, **named: Any) -> Any:
    """Runs around the building of a model, which is followed by the long wait for its weights."""
    global main_layers, model_without_experts, latest_build
    latest_build = None
    if not is_draft_moe_model():
        main_layers, model_without_experts = model_config.num_hidden_layers, None
    build = Build(model_config, load_config)
    token = current_build.set(build)
    try:
        model = initialize(model_config, load_config, *others, **named)
    finally:
        current_build.reset(token)
    if has_gguf(build):
        check_gguf(build)
        if build.numbers and not get_exec().moe.kt_num_gpu_experts:
            model_without_experts = model_config.model_path
    latest_build = build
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
    if build is not None:
        build.numbers.add(config.layer_idx)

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
        if build.load_config.load_format not in SAFETENSORS_FORMATS:
            raise Error("this draft's loader reads the experts itself", kind="unsupported")
        goes_to_cpu = build.draft.goes_to_cpu(position, count_experts(build.model_config.hf_text_config))
    if not goes_to_cpu:
        return None
    # Deferred sums pass only between the main model's layers, which are known by their numbers.
    config = dataclasses.replace(config, layer_idx=0, max_deferred_experts_per_token=0)
    return Source(config, lambda: build.draft.stored_layer(position))
