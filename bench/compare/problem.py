"""The layer and the calls that every contestant gets, and the right answer."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

# An expert's matrix starts this many rows after the previous one's. Engines copy it, so the source can stay small.
EXPERT_STEP = 16


class Shape(NamedTuple):
    hidden: int
    intermediate: int
    experts: int
    top_k: int

    def __str__(self) -> str:
        return "/".join(map(str, self))


@dataclass
class Matrix:
    """One projection of all experts. Its rows are drawn from a small pool, since quantizing them all takes an hour."""

    encoded: Array  # the pool, in bytes
    decoded: Array  # the same as floats, scale included
    scale: float
    picks: Array  # a row of the pool for each row of the overlapping experts
    rows: int

    def picks_of(self, expert: int) -> Array:
        return self.picks[expert * EXPERT_STEP :][: self.rows]

    def stacked(self, pool: Array, experts: int) -> Array:
        """[experts, rows, ...] without overlap, from the pool in any encoding."""
        picks = np.stack([self.picks_of(expert) for expert in range(experts)])
        return np.take(pool, picks, axis=0)


@dataclass
class Batch:
    hidden_states: Array
    expert_ids: Array
    router_weights: Array


@dataclass
class Problem:
    shape: Shape
    format: str
    skew: float
    gate: Matrix
    up: Matrix
    down: Matrix

    @property
    def matrices(self) -> tuple[Matrix, Matrix, Matrix]:
        return self.gate, self.up, self.down

    @property
    def expert_bytes(self) -> int:
        return sum(matrix.rows * matrix.encoded[0].size for matrix in self.matrices)

    def routings(self, tokens: int, seed: int) -> Array:
        """[calls, tokens, top_k] ids, for enough calls to go round all experts."""
        popularity = -self.skew * np.log(np.arange(1, self.shape.experts + 1))
        noise = np.random.default_rng(seed).gumbel(size=(max(4, 512 // tokens), tokens, self.shape.experts))
        return np.argsort(-popularity - noise)[..., : self.shape.top_k].astype(np.int32)

    def batch(self, tokens: int) -> Batch:
        random = np.random.default_rng(tokens)
        states = random.standard_normal((tokens, self.shape.hidden), np.float32)
        weights = random.uniform(0.2, 1.8, (tokens, self.shape.top_k)) / self.shape.top_k
        # Exact in bf16, which some engines take.
        return Batch(from_bf16(to_bf16(states)), self.routings(tokens, 0)[0], weights.astype(np.float32))

    def error(self, batch: Batch, output: Array) -> float:
        """Relative L2 error against double precision, over up to 8 tokens."""
        tokens = np.unique(np.linspace(0, len(output) - 1, 8).astype(int))
        gate, up, down = (matrix.decoded.astype(np.float64) for matrix in self.matrices)
        expected = np.zeros((len(tokens), self.shape.hidden))
        for row, token in zip(expected, tokens, strict=True):
            gates, ups = gate @ batch.hidden_states[token], up @ batch.hidden_states[token]
            for expert, weight in zip(batch.expert_ids[token], batch.router_weights[token], strict=True):
                if expert < 0:
                    continue
                g, u = gates[self.gate.picks_of(expert)], ups[self.up.picks_of(expert)]
                row += weight * (down @ (g / (1 + np.exp(-g)) * u))[self.down.picks_of(expert)]
        return float(np.linalg.norm(output[tokens] - expected) / np.linalg.norm(expected))


def to_bf16(values: Array) -> Array:
    bits = values.astype(np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def from_bf16(bits: Array) -> Array:
    return (bits.astype(np.uint32) << 16).view(np.float32)
