"""Layer.forward on NumPy arrays, which makes its own output."""

import importlib

from ..compare.engine import Prepared
from ..compare.problem import Batch
from .entries import Side
from .problem import StoredProblem

hostmoe = importlib.import_module("hostmoe")  # By name, since only the build folder has it.


class Engine:
    def __init__(self, side: Side) -> None:
        self.backend = hostmoe.Backend()

    def load(self, problem: StoredProblem, threads: int) -> None:
        self.experts = hostmoe.Experts(
            *[hostmoe.Projection(rows, problem.format) for rows in problem.map_projections()]
        )
        self.layer = self.backend.load(self.experts)

    def prepare(self, batch: Batch) -> Prepared:
        def run() -> None:
            self.output = self.layer.forward(batch.hidden_states, batch.expert_ids, batch.router_weights)

        return Prepared(run, batch.expert_ids, lambda: self.output)
