"""Refuses a model whose experts exceed the memory, before a runtime begins its long load."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from . import Backend, Error, Experts

BLANK_WIDTH = 2048
MOST_EXPERTS = 1 << 16  # A layer can have no more. So many blank ones take over 3 TB.


@dataclass(frozen=True)
class PlannedLoad:
    """One layer, of which `backend` is to hold `count` experts."""

    backend: Backend
    experts: Experts
    count: int
    quantize_bits: int

    def weight_bytes(self) -> int:
        """Packs one expert, since the size in the files need not be the size in memory."""
        if self.count == 0:
            return 0
        sample = self.backend.load(self.experts, quantize_bits=self.quantize_bits, expert_map=[0], check_memory=False)
        return self.count * sample.weight_bytes


class LoadAccepted(Exception):
    """Ends a load at its first report of progress."""


def check_free_memory(size: int) -> None:
    """Begins to load one layer of that size, which repeats a blank expert, and stops before it takes the memory.

    So the library's own rule decides, which knows about containers and about caches that give way.
    """

    def stop(done: int, total: int) -> None:
        raise LoadAccepted

    blank = np.zeros((1, BLANK_WIDTH, BLANK_WIDTH), np.float32)
    if count := min(size // (3 * blank.nbytes), MOST_EXPERTS):
        with Backend(threads=1, pin=False) as backend, suppress(LoadAccepted):
            backend.load(Experts(blank, blank, blank), kernels="builtin", expert_map=[0] * count, progress=stop)


def check_model_fits(loads: Iterable[PlannedLoad], advice: str) -> None:
    if os.environ.get("HOSTMOE_CHECK_MEMORY") == "0":
        return
    try:
        check_free_memory(sum(load.weight_bytes() for load in loads))
    except Error as error:
        if error.kind != "out_of_memory":
            raise
        raise Error(f"{error}. {advice}", kind=error.kind) from None
