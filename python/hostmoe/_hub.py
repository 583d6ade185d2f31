"""Finds the files of a model that a serving runtime has downloaded."""

from contextlib import suppress
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

from . import Error

SETTINGS = ("config.json", "params.json", "quantize_config.json", "hf_quant_config.json")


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
