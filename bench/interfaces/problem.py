"""The comparison's layer, stored in files as a model is, and routed so that no weights stay in the caches."""

import mmap
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..compare.problem import Array, Problem


@dataclass
class StoredProblem(Problem):
    folder: Path
    unused_slots: int  # So many of each token's slots have the id -1.

    def routings(self, tokens: int, seed: int) -> Array:
        """Renames each call's experts to those that have waited longest. Which tokens share an expert stays the same.

        In a model, all other layers pass through the caches between two calls of one. Here, its popular experts would
        otherwise stay there.
        """
        calls = super().routings(tokens, seed)
        waiting = np.random.default_rng(0).permutation(self.shape.experts)
        for ids in calls:
            used = ids[:, : self.shape.top_k - self.unused_slots]
            distinct, places = np.unique(used, return_inverse=True)
            ids[:] = -1
            used[:] = waiting[places].reshape(used.shape)
            waiting = np.roll(waiting, -len(distinct))
        return calls

    def file_of(self, index: int) -> Path:
        return self.folder / f"projection-{index}"

    def write_projections(self) -> None:
        for index, matrix in enumerate(self.matrices):
            matrix.stacked(matrix.encoded, self.shape.experts).tofile(self.file_of(index))

    def map_projections(self) -> list[Array]:
        """Gate, up and down as [experts, rows, bytes], mapped as llama.cpp maps a model."""
        projections = []
        for index, matrix in enumerate(self.matrices):
            with self.file_of(index).open("rb") as file:
                mapping = mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ)
            projections.append(np.frombuffer(mapping, np.uint8).reshape(self.shape.experts, matrix.rows, -1))
        return projections
