"""Refuses a model whose experts exceed the memory, before a runtime begins its long load."""

import os
from collections.abc import Iterable
from dataclasses import dataclass

from . import Backend, Error, Experts
from ._core import _check_free_memory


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


def check_model_fits(loads: Iterable[PlannedLoad], advice: str) -> None:
    if os.environ.get("HOSTMOE_CHECK_MEMORY") == "0":
        return
    try:
        _check_free_memory(sum(load.weight_bytes() for load in loads))
    except Error as error:
        if error.kind != "out_of_memory":
            raise
        raise Error(f"{error}. {advice}", kind=error.kind) from None
