"""Fetches the headers of a model on the hub, and none of its weights, so that `hostmoe plan` can read them."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath

from huggingface_hub import HfFileSystem

from . import Checkpoint, Error
from ._hub import DOWNLOADS_AT_ONCE, INDEX, MISTRAL_INDEX, SETTINGS

FIRST_BYTES = 1 << 16
MOST_HEADER_BYTES = 1 << 28
PART = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$")
# llama.cpp passes over these too, and takes this format if none is named.
NO_MODEL = re.compile(r"mmproj|imatrix|(^|/)(mtp|dflash|dspark|eagle3)-", re.IGNORECASE)
USUAL_QUANT = "Q4_K_M"


def gguf_parts(repository: str, files: list[str], quant: str) -> list[str]:
    models: dict[str, list[str]] = {}
    for file in sorted(files):
        if PART.search(file) and not NO_MODEL.search(file):
            models.setdefault(PART.sub("", file), []).append(file)
    named = [stem for stem in models if re.search(rf"(?i)(^|[-._/]){re.escape(quant or USUAL_QUANT)}($|[-.])", stem)]
    if named:
        return models[min(named, key=len)]
    if len(models) == 1 and not quant:
        return next(iter(models.values()))
    names = ", ".join(PurePosixPath(stem).name for stem in models)
    cause = f"name one after a colon, by the end of its name: {names}" if models else "it has none"
    raise Error(f"{repository} has no GGUF model in {quant or USUAL_QUANT}; {cause}", kind="bad_file")


def fetch_gguf_header(hub: HfFileSystem, source: str, target: Path) -> None:
    """A GGUF file does not state how long its header is, so only the reader can tell when there is enough."""
    start = b""
    while len(start) < MOST_HEADER_BYTES and (more := hub.cat_file(source, len(start), 2 * len(start) + FIRST_BYTES)):
        start += more
        target.write_bytes(start)
        try:
            Checkpoint(target)
        except Error as error:
            if str(error) == f"{target}: the file is truncated within its GGUF header":
                continue
        return


def fetch_safetensors_header(hub: HfFileSystem, source: str, target: Path) -> None:
    length = int.from_bytes(hub.cat_file(source, 0, 8), "little")
    target.write_bytes(hub.cat_file(source, 0, 8 + min(length, MOST_HEADER_BYTES)))


def fetch_headers(repository: str, quant: str, folder: Path) -> str | None:
    """Returns the name in the repository of a GGUF model's first part. In `folder` it lies without its own folders."""
    hub = HfFileSystem(block_size=1)  # It would otherwise read megabytes ahead.
    root = f"{repository}/"
    files = [file.removeprefix(root) for file in hub.find(repository)]
    shards = [file for file in files if file.endswith(".safetensors") and "/" not in file]
    is_gguf = bool(quant) or (not shards and any(file.endswith(".gguf") for file in files))
    wanted = gguf_parts(repository, files, quant) if is_gguf else shards
    if not wanted:
        raise Error(f"{repository} has neither safetensors nor a GGUF file", kind="bad_file")
    if not is_gguf:
        for name in {*SETTINGS, INDEX, MISTRAL_INDEX} & {*files}:
            (folder / name).write_bytes(hub.cat_file(root + name))
    targets = [folder / PurePosixPath(file).name for file in wanted]
    fetch = fetch_gguf_header if is_gguf else fetch_safetensors_header
    with ThreadPoolExecutor(DOWNLOADS_AT_ONCE) as pool:
        list(pool.map(lambda file, target: fetch(hub, root + file, target), wanted, targets))
    return wanted[0] if is_gguf else None
