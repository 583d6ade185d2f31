"""Finds the experts of a draft model for speculative decoding, and decides whether the CPU takes them.

A runtime numbers a draft's layers in its own way, so they are matched to the files' by their order.
"""

import json
import os
import re
import shutil
import struct
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from . import Checkpoint, Error
from ._core import _setting
from ._runtimes import log

# A draft runs several times for each step of the main model, so the GPU keeps it unless that costs much memory.
LARGE_BYTES = 2 << 30
KEEP_DRAFT_ON_GPU = "HOSTMOE_DRAFT=gpu leaves a draft's experts on the GPU"
HEAD_TENSOR = re.compile(r"((?:\w+\.)*?mtp(?:[._]\w+)*?\.\d+)\.(?:\w+\.)*?experts\.(.+)")


@dataclass(frozen=True)
class FileTensor:
    file: Path
    start: int
    size: int
    dtype: str
    shape: list[int]


# A stack is all tensors of one layer's experts, by the part of their names that follows "experts.".
Stack = dict[str, FileTensor]


def head_stacks(checkpoint: Checkpoint) -> list[Stack]:
    """The experts under names such as mtp.layers.0, which a Checkpoint passes over."""
    stacks: dict[str, Stack] = defaultdict(dict)
    for path in (path for path in checkpoint.files if path.suffix == ".safetensors"):
        with path.open("rb") as file:
            (length,) = struct.unpack("<Q", file.read(8))
            header = json.loads(file.read(length))
        for name, entry in header.items():
            if match := HEAD_TENSOR.fullmatch(name):
                start, end = entry["data_offsets"]
                tensor = FileTensor(path, 8 + length + start, end - start, entry["dtype"], entry["shape"])
                stacks[match[1]][match[2]] = tensor
    if len({prefix.rpartition(".")[0] for prefix in stacks}) > 1:
        return []  # These are several heads, and nothing says which of them the runtime builds.
    return [stacks[prefix] for prefix in sorted(stacks, key=lambda prefix: int(prefix.rpartition(".")[2]))]


def write_stack(stack: Stack, layer: int, destination: int) -> None:
    """Writes a safetensors file in which the stack is that layer's. The bytes never pass through this process."""
    header, offset = {}, 0
    for name, tensor in stack.items():
        entry = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [offset, offset + tensor.size]}
        header[f"model.layers.{layer}.mlp.experts.{name}"] = entry
        offset += tensor.size
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(destination, "wb", closefd=False) as file:
        file.write(struct.pack("<Q", len(text)) + text)
    for tensor in stack.values():
        with tensor.file.open("rb") as source:
            done = 0
            while done < tensor.size:
                sent = os.sendfile(destination, source.fileno(), tensor.start + done, tensor.size - done)
                if sent == 0:
                    raise Error(f"{tensor.file} ends within a tensor", kind="bad_file")
                done += sent


class RenamedStack:
    """A folder whose one layer is a copy of the stack, in memory.

    That is freed once this is closed and nothing maps it any more. A layer in place goes on mapping it.
    """

    def __init__(self, original: Checkpoint, stack: Stack, layer: int) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="hostmoe-draft-")
        self._file = open(os.memfd_create("hostmoe-draft"), "rb")  # noqa: SIM115
        folder = Path(self._folder.name)
        write_stack(stack, layer, self._file.fileno())
        (folder / "model.safetensors").symlink_to(f"/proc/self/fd/{self._file.fileno()}")
        for path in original.files:
            if path.suffix == ".json" and not path.name.endswith(".index.json"):
                shutil.copy(path, folder)
        self.checkpoint = Checkpoint(folder)

    def close(self) -> None:
        self._file.close()
        self._folder.cleanup()


@dataclass(frozen=True)
class StoredLayer:
    """Where one layer's experts are. Call `close` once they are loaded."""

    checkpoint: Checkpoint
    number: int
    copy: RenamedStack | None = None

    def close(self) -> None:
        if self.copy is not None:
            self.copy.close()


class Draft:
    """The stacks of experts that a draft model would load from `checkpoint`.

    `architecture` is the runtime's name for its class. A head is a draft that works from the main model's hidden
    states, and so is not a whole model that runs by itself.
    """

    def __init__(
        self, checkpoint: Checkpoint, architecture: str, *, is_head: bool, is_in_main_files: bool, main_layers: int
    ) -> None:
        self._checkpoint, self._main_layers = checkpoint, main_layers
        self._stacks: list[int] | list[Stack] = []
        if is_head and re.search("MTP|NextN", architecture, re.IGNORECASE):
            self._stacks = [number for number in checkpoint.layers if number >= main_layers]
        if is_head and not self._stacks and re.search("MTP|NextN|DSpark", architecture, re.IGNORECASE):
            self._stacks = head_stacks(checkpoint)
        if not self._stacks and not (is_head and is_in_main_files):
            self._stacks = checkpoint.layers

    def _bytes_of(self, stack: int | Stack, experts: int) -> int:
        if isinstance(stack, int):
            return experts * sum(len(tensor.data) for tensor in self._checkpoint.tensors(stack, 0))
        return sum(tensor.size for tensor in stack.values())

    def goes_to_cpu(self, position: int, experts: int) -> bool:
        """`position` counts the draft's layers that have experts. Every rank comes to the same answer."""
        if position >= len(self._stacks):
            raise Error("it is not clear which of the files' experts are the draft's", kind="unsupported")
        size = len(self._stacks) * self._bytes_of(self._stacks[0], experts)
        return draft_place() == "cpu" or size > LARGE_BYTES

    def stored_layer(self, position: int) -> StoredLayer:
        stack = self._stacks[position]
        if isinstance(stack, int):
            return StoredLayer(self._checkpoint, stack)
        # Where config.json has a list with a value for each layer, the head's values follow the main model's.
        number = self._main_layers + position
        copy = RenamedStack(self._checkpoint, stack, number)
        return StoredLayer(copy.checkpoint, number, copy)


def draft_place() -> str | None:
    """Is "cpu" or "gpu" if the user has chosen. Otherwise the draft's size decides."""
    return _setting("HOSTMOE_DRAFT")


@contextmanager
def else_on_gpu() -> Iterator[None]:
    """A draft that hostmoe cannot take stays with the runtime, unless the user has asked for the CPU."""
    try:
        yield
    except Error as error:
        if draft_place() == "cpu":
            raise
        log.warning("hostmoe leaves a draft model's experts on the GPU: %s", error)
