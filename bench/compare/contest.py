"""Times the contestants on one layer, in turns."""

import contextlib
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from .engine import CannotRun, Entry
from .machine import available_bytes, cache_bytes
from .problem import Problem
from .process import PINNED_OPENMP, Process

Row = dict[str, Any]

TOO_LARGE = "too little memory"
PROCESS_BYTES = 600e6  # an interpreter and an engine's workspace


@dataclass
class Settings:
    cpus: list[int]  # one for each thread
    tokens: list[int]
    rounds: int
    seconds: float


class Contest:
    """Those that fit the memory together form a heat, and alternate. Heats follow each other."""

    def __init__(self, problem: Problem, settings: Settings, read_bandwidth: Callable[[], float]) -> None:
        self.problem = problem
        self.settings = settings
        self.read_bandwidth = read_bandwidth
        self.weight_bytes = problem.expert_bytes * problem.shape.experts
        self.heat = 0
        self.loaded: dict[Entry, Process] = {}
        self.load_results: dict[Entry, dict[str, float]] = {}
        self.rows: list[Row] = []

    def run(self, entries: Iterator[Entry]) -> list[Row]:
        try:
            for entry in entries:
                needed = entry.peak_memory * self.weight_bytes + PROCESS_BYTES
                if needed > available_bytes():
                    self.run_heat()
                with self.recording_failure(entry):
                    if needed > available_bytes():
                        raise CannotRun(TOO_LARGE)
                    self.load(entry)
            self.run_heat()
        finally:
            self.unload()
        return self.rows

    def load(self, entry: Entry) -> None:
        cpus = None if entry.kind == "kt" else self.settings.cpus  # it pins itself to the same, and needs one more
        process = Process(entry.python, cpus, **({} if entry.name in ("hostmoe", "kt-kernel") else PINNED_OPENMP))
        self.loaded[entry] = process
        arguments = entry, self.problem, len(self.settings.cpus), max(self.settings.tokens)
        self.load_results[entry] = {"huge_page_share": process.ask("load", *arguments)}

    def unload(self) -> None:
        while self.loaded:
            self.loaded.popitem()[1].close()

    def run_heat(self) -> None:
        if self.loaded:
            for tokens in self.settings.tokens:
                self.time_all(tokens)
            self.heat += 1
        self.unload()

    def time_all(self, tokens: int) -> None:
        errors: dict[Entry, float] = {}
        for entry, process in list(self.loaded.items()):
            with self.recording_failure(entry, tokens=tokens):
                errors[entry] = process.ask("prepare", tokens)
        medians: dict[Entry, list[float]] = {entry: [] for entry in errors}
        bandwidths = []
        for turn in range(self.settings.rounds):
            if turn == 0 or tokens == min(self.settings.tokens):
                bandwidths.append(self.read_bandwidth())
            for entry in [entry for entry in errors if entry in self.loaded][:: -1 if turn % 2 else 1]:
                with self.recording_failure(entry, tokens=tokens):
                    medians[entry].append(1e6 * self.loaded[entry].ask("time", 1 + turn, self.settings.seconds))

        active = statistics.mean(len(set(ids.flat) - {-1}) for ids in self.problem.routings(tokens, 1))
        for entry in filter(self.loaded.__contains__, errors):
            self.record(
                entry,
                tokens=tokens,
                median_us=statistics.median(medians[entry]),
                range_us=[min(medians[entry]), max(medians[entry])],
                error=errors[entry],
                weight_bytes=active * self.problem.expert_bytes,
                read_gb_per_s=statistics.median(bandwidths) / 1e9,
                heat=self.heat,
                times_the_cache=self.weight_bytes / max(cache_bytes(self.settings.cpus), 1),
                **self.load_results[entry],
            )

    @contextlib.contextmanager
    def recording_failure(self, entry: Entry, **details: object) -> Iterator[None]:
        try:
            yield
        except CannotRun as reason:
            self.record(entry, **details, cannot_run=str(reason))
            if entry in self.loaded:
                self.loaded.pop(entry).close()

    def record(self, entry: Entry, **results: object) -> None:
        cell = {"shape": str(self.problem.shape), "format": self.problem.format, "threads": len(self.settings.cpus)}
        self.rows.append(cell | {"name": entry.name, "configuration": entry.configuration} | results)
