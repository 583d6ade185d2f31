"""Finds a model's files, in a folder or on the hub."""

import os
from pathlib import Path
from typing import Any

import transformers

HUB_OPTIONS = ("cache_dir", "revision", "subfolder", "token", "local_files_only", "proxies")


def find_file(name: str | os.PathLike[str], file: str, hub_options: dict[str, Any]) -> Path | None:
    found = transformers.utils.cached_file(name, file, _raise_exceptions_for_missing_entries=False, **hub_options)
    return None if found is None else Path(found)
