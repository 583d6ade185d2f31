"""The backend of a scheduler's process, and its share of the host's cores."""

import functools
from dataclasses import dataclass

import torch.distributed as dist

from .. import Backend
from .._runtimes import StreamFailures, start_backend
from ._deferral import Deferral


@dataclass(frozen=True)
class Share:
    """One of `ranks` equal parts of the host, in which `schedulers` processes each spin on a core of their own."""

    rank: int = 0
    ranks: int = 1
    schedulers: int = 1


share: Share | None = None  # Upstream's plug-in sets this. In the fork, which has no plug-ins, it stays None.
is_cpu_engine = False  # The plug-in sets this too. PyTorch's threads then use all cores, and none drives a GPU.
failures = StreamFailures()  # One thread enqueues a step and sends out its tokens, so the calls need no guard.


@functools.cache
def shared_backend(threads: int, nodes: tuple[int, ...]) -> tuple[Backend, Deferral]:
    """All layers must share one backend, because it carries deferred sums from each to the next."""
    ours = share or Share(schedulers=dist.get_world_size() if dist.is_initialized() else 1)
    # A scheduler replays one graph at a time, and it has thousands: one for each layer and size of prefill.
    backend = start_backend(
        0 if is_cpu_engine else ours.schedulers,
        share_cores=is_cpu_engine,
        threads=threads,
        nodes=nodes,
        rank=ours.rank,
        ranks=ours.ranks,
        graphs_share_staging=True,
    )
    failures.backends.add(backend)
    return backend, Deferral()


def check_streams(*arguments: object, **keywords: object) -> None:
    """Runs before a scheduler sends out tokens. Its error ends the server."""
    failures.check()
