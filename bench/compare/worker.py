"""A contestant's process: it answers pickled requests, so that its threads, memory and crashes stay its own."""

import ctypes
import importlib
import os
import pickle
import statistics
import sys
import time
from pathlib import Path
from typing import Any

from .engine import CannotRun, Engine, Entry
from .problem import Problem


class Worker:
    def load(self, entry: Entry, problem: Problem, threads: int, most_tokens: int) -> float:
        """Returns the share of its memory that is in huge pages."""
        self.problem = problem
        module = importlib.import_module(f".{entry.kind}", __package__)
        self.engine: Engine = module.Engine(entry, problem, threads, most_tokens)
        lines = Path("/proc/self/smaps_rollup").read_text().splitlines()[1:]
        sizes = {line.split(":")[0]: int(line.split()[1]) for line in lines}
        if 1024 * sizes["Anonymous"] < 0.8 * problem.expert_bytes * problem.shape.experts:
            raise CannotRun("it reads the overlapping source, which would stay in the caches")
        return sizes["AnonHugePages"] / sizes["Anonymous"]

    def prepare(self, tokens: int) -> float:
        """Warms up, and returns the error."""
        self.batch = self.problem.batch(tokens)
        self.prepared = self.engine.prepare(self.batch)
        start = time.perf_counter()
        self.prepared.run()
        self.first_call_seconds = time.perf_counter() - start
        return self.problem.error(self.batch, self.prepared.output())

    def time(self, seed: int, seconds: float) -> float:
        """Returns the median of calls with fresh routing."""
        routings = self.problem.routings(len(self.batch.hidden_states), seed)
        durations: list[float] = []
        end = time.perf_counter() + seconds
        while not durations or time.perf_counter() < end:
            self.prepared.expert_ids[:] = routings[len(durations) % len(routings)]
            start = time.perf_counter()
            self.prepared.run()
            durations.append(time.perf_counter() - start)
        return statistics.median(durations)

    def read_bandwidth(self, library: str, threads: int) -> float:
        measure = ctypes.CDLL(library).read_bytes_per_second
        measure.restype = ctypes.c_double
        return float(measure(threads))


def serve(worker: Worker) -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # engines print
    while True:
        method, arguments = pickle.load(sys.stdin.buffer)
        try:
            answer: Any = getattr(worker, method)(*arguments)
        except Exception as error:
            answer = error if isinstance(error, CannotRun) else CannotRun(f"{type(error).__name__}: {error}")
        time.sleep(0.005)  # stopped while they spin, hostmoe's workers would take it for a crowded CPU and back off
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    serve(Worker())
