"""A row in a shared library that implements engine.hpp: C++, C, the stream call and llama.cpp."""

import ctypes

import numpy as np

from ..compare import native
from ..compare.engine import CannotRun, Prepared
from ..compare.problem import Array, Batch
from .entries import Side
from .problem import StoredProblem

GPU_BATCH = 32  # llama.cpp's GGML_OP_OFFLOAD_MIN_BATCH
ON_THE_GPU = f"llama.cpp gives batches of {GPU_BATCH} tokens or more to the GPU"


class Engine:
    def __init__(self, side: Side) -> None:
        self.configuration, self.library = side.configuration, ctypes.CDLL(side.location)
        self.library.engine_start()

    def load(self, problem: StoredProblem, threads: int) -> None:
        self.projections = problem.map_projections()
        matrices = [native.EngineMatrix(rows.ctypes.data, rows.strides[0], 1) for rows in self.projections]
        native.load_layer(self.library, problem, self.configuration, threads, matrices)

    def prepare(self, batch: Batch) -> Prepared:
        if self.configuration == "products":
            return self.prepare_products(batch)
        output = np.full_like(batch.hidden_states, np.nan)
        native.prepare_call(self.library, batch, output)

        def delivered() -> Array:
            self.library.engine_deliver()
            return output

        return Prepared(self.library.engine_run, batch.expert_ids, delivered)

    def prepare_products(self, batch: Batch) -> Prepared:
        """The GPU would weight and sum the slots, so that is not timed."""
        if len(batch.hidden_states) >= GPU_BATCH:
            raise CannotRun(ON_THE_GPU)
        slots = np.full((*batch.expert_ids.shape, batch.hidden_states.shape[1]), np.nan, np.float32)
        native.prepare_call(self.library, batch, slots)

        def summed() -> Array:
            return np.asarray(
                np.sum(slots * batch.router_weights[..., None], 1, where=batch.expert_ids[..., None] >= 0)
            )

        return Prepared(self.library.engine_run, batch.expert_ids, summed)
