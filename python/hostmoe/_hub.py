"""Finds those of a model's files that a runtime needs, in a folder or on the hub."""

import functools
import json
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

from . import Checkpoint, Error

SETTINGS = ("config.json", "params.json", "quantize_config.json", "hf_quant_config.json")
INDEX = "model.safetensors.index.json"
MISTRAL_INDEX = "consolidated.safetensors.index.json"
EXPERT_TENSORS = (r"\.experts\.", r"_moe\.(input|output)_linear\.", r"\.moe\.(gate|up|down)_proj\.")
# A tower for images or sound may have experts too, and those stay with the runtime.
TEXT_LAYER = re.compile(r"(?:(?:model|language_model|backbone|thinker)\.)*layers\.(\d+)\.")
DOWNLOADS_AT_ONCE = 8

Finder = Callable[[str], Path | None]


def model_folder(model: str, revision: str | None, download_dir: str | None) -> Path:
    """A runtime fetches only some of a repository's files, and into `download_dir` only the weights."""
    if Path(model).exists():
        return Path(model)
    found = []
    for name in SETTINGS:
        with suppress(EntryNotFoundError):
            found.append(Path(hf_hub_download(model, name, revision=revision, cache_dir=download_dir)))
    if not found:
        where = download_dir or "the hub's cache"
        raise Error(f"{model}: neither config.json nor params.json is in {where}, or could be fetched", kind="bad_file")
    return found[0].parent


def is_expert(tensor: str) -> bool:
    return re.search("|".join(EXPERT_TENSORS), tensor) is not None


def is_unread_expert(tensor: str, main_layers: int, *, by_head: bool) -> bool:
    """With the main model's experts in a GGUF file, only a head that drafts tokens reads any, namely its own."""
    if not is_expert(tensor):
        return False
    if layer := TEXT_LAYER.match(tensor):
        return not by_head or int(layer[1]) < main_layers
    return not by_head and re.search(r"\bmtp[._]", tensor) is not None


def shorter_index(index: Path, is_unread: Callable[[str], bool] = is_expert) -> dict[str, str] | None:
    """Each tensor's shard, less the shards that hold only unread tensors. It is None if there are no such shards."""
    shards: dict[str, str] = json.loads(index.read_bytes())["weight_map"]
    needed = {shard for tensor, shard in shards.items() if not is_unread(tensor)}
    kept = {tensor: shard for tensor, shard in shards.items() if shard in needed}
    return kept if len(kept) < len(shards) else None


def find_shards(model: str | os.PathLike[str], shards: Iterable[str], find: Finder) -> dict[str, Path]:
    names, files = sorted(set(shards)), {}
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise Error(f"{model}: its index names '{name}', which is no file of the model", kind="bad_file")
    pool = ThreadPoolExecutor(DOWNLOADS_AT_ONCE)
    try:
        for name, found in zip(names, pool.map(find, names), strict=True):
            if found is None:
                raise Error(f"{model}: {name} is missing, and holds more than experts", kind="bad_file")
            files[name] = found
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # Neither an error nor Ctrl-C should wait for the downloads.
    return files


def link_model(
    folder: Path, shards: dict[str, str], files: dict[str, Path], settings: Iterable[str], find: Finder, index: str
) -> None:
    """Makes `folder` stand in for the model's, for a reader that would open every shard of an index."""
    for name, file in (files | {name: found for name in settings if (found := find(name))}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to(file.absolute())
    (folder / index).write_text(json.dumps({"metadata": {}, "weight_map": shards}))


def find_file(model: str, revision: str | None, cache: str | None, may_fetch: bool, name: str) -> Path | None:
    if Path(model).is_dir():
        return Path(model, name) if Path(model, name).is_file() else None
    with suppress(EntryNotFoundError):
        return Path(hf_hub_download(model, name, revision=revision, cache_dir=cache, local_files_only=not may_fetch))
    return None


@dataclass
class NeededShards:
    """What a serving runtime reads of a model, some of whose shards may be absent."""

    index: Path
    shards: dict[str, str]
    files: dict[str, Path]
    find: Finder

    def paths(self) -> list[str]:
        return [str(file) for file in self.files.values()]

    def checkpoint(self) -> Checkpoint:
        """Its files are links, which last as long as this object."""
        folder = Path(tempfile.mkdtemp(prefix="hostmoe-shards-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        link_model(folder, self.shards, self.files, SETTINGS, self.find, self.index.name)
        return Checkpoint(folder)


def needed_shards(
    model: str,
    revision: str | None,
    cache: str | None,
    index_name: str,
    is_unread: Callable[[str], bool],
    *,
    may_fetch: bool = True,
) -> NeededShards | None:
    """Fetches the shards that hold more than unread tensors. If all do, it leaves them to the runtime and is None."""
    index = find_file(model, revision, cache, may_fetch, index_name)
    shards = None if index is None else shorter_index(index, is_unread)
    if index is None or shards is None:
        return None
    # In the hub's cache, the folder's name is the index's commit, from which a branch may move on meanwhile.
    find = functools.partial(find_file, model, index.parent.name, cache, may_fetch)
    return NeededShards(index, shards, find_shards(model, shards.values(), find), find)
