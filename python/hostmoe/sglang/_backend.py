"""The backend of a scheduler's process, and its share of the host's cores."""

import functools
import os
import weakref
from dataclasses import dataclass

import torch.distributed as dist

from .._backend import Backend, count_cores
from ._deferral import Deferral


@dataclass(frozen=True)
class Share:
    """One of `ranks` equal parts of the host, in which `schedulers` processes each spin on a core of their own."""

    rank: int = 0
    ranks: int = 1
    schedulers: int = 1


share: Share | None = None  # Upstream's plug-in sets it. The fork has no plug-ins.
_backends: "weakref.WeakSet[Backend]" = weakref.WeakSet()


@functools.cache
def shared_backend(threads: int, nodes: tuple[int, ...]) -> tuple[Backend, Deferral]:
    """All layers must share one: it carries deferred sums from each to the next."""
    ours = share or Share(schedulers=dist.get_world_size() if dist.is_initialized() else 1)
    # A scheduler replays one graph at a time, and it has thousands: one for each layer and size of prefill.
    create = functools.partial(Backend, nodes=nodes, rank=ours.rank, ranks=ours.ranks, graphs_share_staging=True)
    if threads == 0 and os.environ.get("HOSTMOE_THREADS", "").strip("0") == "":
        threads = max(count_cores(create) - ours.schedulers, 1)
    backend = create(threads=threads)
    _backends.add(backend)
    return backend, Deferral()


def check_streams(*arguments: object, **keywords: object) -> None:
    """Runs before a scheduler sends out tokens, since a graph's replay makes no call that could raise.

    The error ends the server, whose cache of prefixes now holds NaN.
    """
    for backend in _backends:
        backend.check_streams()
