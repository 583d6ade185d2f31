"""An engine in a shared library that implements engine.hpp."""

import ctypes
from ctypes import c_char_p, c_float, c_int, c_size_t, c_void_p

import numpy as np

from .engine import CannotRun, Entry, Prepared
from .problem import EXPERT_STEP, Array, Batch, Problem


class EngineMatrix(ctypes.Structure):
    _fields_ = [("rows", c_void_p), ("expert_stride", c_size_t), ("scale", c_float)]


class EngineLayer(ctypes.Structure):
    _fields_ = [
        ("format", c_char_p),
        ("configuration", c_char_p),
        *[(name, c_int) for name in ("hidden", "intermediate", "experts", "top_k", "threads")],
        *[(name, EngineMatrix) for name in ("gate", "up", "down")],
    ]


class EngineCall(ctypes.Structure):
    _fields_ = [
        ("tokens", c_int),
        *[(name, c_void_p) for name in ("hidden_states", "expert_ids", "router_weights", "output")],
    ]


def load_layer(
    library: ctypes.CDLL, problem: Problem, configuration: str, threads: int, matrices: list[EngineMatrix]
) -> None:
    layer = EngineLayer(problem.format.encode(), configuration.encode(), *problem.shape, threads, *matrices)
    library.engine_load.restype = c_char_p
    if reason := library.engine_load(ctypes.byref(layer)):
        raise CannotRun(reason.decode())


def prepare_call(library: ctypes.CDLL, batch: Batch, output: Array) -> None:
    arrays = batch.hidden_states, batch.expert_ids, batch.router_weights, output
    library.engine_prepare(ctypes.byref(EngineCall(len(output), *[array.ctypes.data for array in arrays])))


class Engine:
    def __init__(self, entry: Entry, problem: Problem, threads: int, most_tokens: int) -> None:
        self.library = ctypes.CDLL(entry.location)
        in_place = entry.configuration == "in_place"  # overlapping experts would then stay in the cache
        self.sources = []
        matrices = []
        for matrix in problem.matrices:
            rows = matrix.stacked(matrix.encoded, problem.shape.experts) if in_place else matrix.encoded[matrix.picks]
            self.sources.append(rows)
            stride = rows.strides[0] * (1 if in_place else EXPERT_STEP)
            matrices.append(EngineMatrix(rows.ctypes.data, stride, matrix.scale))
        load_layer(self.library, problem, entry.configuration, threads, matrices)

    def prepare(self, batch: Batch) -> Prepared:
        output = np.full_like(batch.hidden_states, np.nan)
        prepare_call(self.library, batch, output)
        return Prepared(self.library.engine_run, batch.expert_ids, lambda: output)
