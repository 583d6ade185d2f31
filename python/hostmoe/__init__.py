"""Runs the routed experts of Mixture-of-Experts models on the CPU.

The modules `transformers`, `sglang` and `distributed` need PyTorch, and are imported on their own.

The classes and their options are those of C++, whose headers have the details. Warnings go to the logger `hostmoe`.
A child of `fork` gets Error from its parent's backends, layers and futures, and can make its own. None of those can be
pickled. A daemon thread that is inside hostmoe when the interpreter exits sleeps until the process ends.
"""

from . import _affinity as _affinity
from ._backend import Backend
from ._core import (
    Activation,
    BackendInfo,
    Checkpoint,
    Counters,
    Experts,
    Future,
    Layer,
    MatrixCopy,
    Projection,
    Router,
    StoredTensor,
)
from ._core import __version__ as __version__
from ._error import Error

__all__ = [
    "Activation",
    "Backend",
    "BackendInfo",
    "Checkpoint",
    "Counters",
    "Error",
    "Experts",
    "Future",
    "Layer",
    "MatrixCopy",
    "Projection",
    "Router",
    "StoredTensor",
]
