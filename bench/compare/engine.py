"""What a contestant is."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from .problem import Array, Batch


class CannotRun(Exception):
    """With the reason that the report gives."""


@dataclass(frozen=True)
class Entry:
    name: str
    configuration: str
    kind: str  # the module that defines its Engine
    location: str  # of its library or package
    python: str
    peak_memory: float = 1.4  # as a multiple of the weights


class Prepared(NamedTuple):
    run: Callable[[], object]
    expert_ids: Array  # what `run` reads
    output: Callable[[], Array]


class Engine(Protocol):
    """Built from an Entry, a Problem, the thread count and the most tokens that it will get."""

    def prepare(self, batch: Batch) -> Prepared: ...
