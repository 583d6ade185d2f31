"""Expert parallelism over torch.distributed."""

from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from . import Backend, Error, Experts

__all__ = ["ShardedLayer"]

# Otherwise Gloo's thread may be the one to free the tensor. That takes the GIL, and aborts a process that is exiting.
_last_reductions: WeakKeyDictionary[dist.ProcessGroup, dist.Work] = WeakKeyDictionary()


class ShardedLayer:
    """A layer whose experts are dealt to the ranks of a group in turn. Each rank reads and holds only its own.

    The group, by default the world, must reduce CPU tensors, as Gloo does. `options` go to Backend.load.
    Rank r of n holds experts r, r + n and so on, and the partial sums are added in float32. A rank that is dead, or
    silent for longer than `timeout`, gives the others Error. Ranks on one host should share out its cores with
    `Backend(rank=, ranks=)`.
    """

    def __init__(
        self,
        backend: Backend,
        experts: Experts,
        *,
        group: dist.ProcessGroup | None = None,
        timeout: timedelta = timedelta(seconds=60),
        **options: Any,
    ) -> None:
        rank, ranks = dist.get_rank(group), dist.get_world_size(group)
        if rank < 0:
            raise ValueError("this process is no member of the group")
        expert_map = list(options.pop("expert_map", ()))
        others = {expert for expert in range(len(expert_map) or experts.count) if expert % ranks != rank}
        left_out = others.union(options.pop("left_out", ()))
        self.local = backend.load(experts, expert_map=expert_map, left_out=left_out, **options)
        self._group: Any = group or dist.group.WORLD
        # A time-out on wait() alone would leave the operation pending, and the process unable to exit.
        self._reduction = dist.AllreduceOptions()
        self._reduction.timeout = timeout

    def __repr__(self) -> str:
        return f"ShardedLayer({self.local!r})"

    def forward(
        self, hidden_states: torch.Tensor, expert_ids: torch.Tensor, router_weights: torch.Tensor
    ) -> torch.Tensor:
        """Every rank passes the same CPU tensors and gets the whole sum. Raises Error if another fails to take part."""
        total = torch.empty(hidden_states.shape, dtype=torch.float32, device="cpu")
        self.local.forward(hidden_states, expert_ids, router_weights, output=total)
        try:
            work = _last_reductions[self._group] = self._group.allreduce([total], self._reduction)
            work.wait()
        except RuntimeError as cause:
            raise Error(f"the ranks could not add up their experts' outputs: {cause}", kind="other") from cause
        return total.to(hidden_states.dtype)
