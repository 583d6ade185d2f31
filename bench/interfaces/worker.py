"""A row's process. Beside what the comparison's does, it times the start-up, the load and the first call."""

import importlib
import time
from typing import Protocol

from ..compare import worker
from ..compare.engine import Engine
from .entries import Side
from .problem import StoredProblem


class Interface(Engine, Protocol):
    """Built from a Side. That and the import of its module are its start-up."""

    def load(self, problem: StoredProblem, threads: int) -> None: ...


class Worker(worker.Worker):
    engine: Interface

    def time_start(self, side: Side) -> float:
        start = time.perf_counter()
        self.engine = importlib.import_module(f".{side.kind}", __package__).Engine(side)
        return time.perf_counter() - start

    def time_load(self, problem: StoredProblem, threads: int) -> float:
        self.problem = problem
        start = time.perf_counter()
        self.engine.load(problem, threads)
        return time.perf_counter() - start

    def first_call(self) -> float:
        return self.first_call_seconds


if __name__ == "__main__":
    worker.serve(Worker())
