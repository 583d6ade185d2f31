"""The backend of the process that computes the experts."""

import functools
import os

from .._backend import Backend, count_cores


@functools.cache
def shared_backend(gpus: int) -> Backend:
    threads = 0
    if gpus > 0 and not os.environ.get("HOSTMOE_THREADS", "").strip("0"):
        # The thread that drives each GPU spins, and would take turns with a worker. On a small host, half must do.
        cores = count_cores(Backend)
        threads = max(cores - gpus, (cores + 1) // 2)
    # vLLM replays one graph at a time, and has one for each layer and batch size.
    return Backend(threads=threads, share_cores=gpus == 0, graphs_share_staging=True)
