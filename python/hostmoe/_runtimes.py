"""The decisions that are the same in every runtime: transformers, vLLM and SGLang.

An adapter translates its runtime's terms and then comes here, in this order: `start_backend`, `stored_experts` and
`check_sizes` for each layer, `plan_model` before the long load, `announce` after it, and `call_on_stream` for
each batch. An adapter passes Backend.load only the options that its user gave in the runtime's own terms, because the
load takes the others from the HOSTMOE_ variables.
"""

import logging
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

from . import Activation, Backend, Checkpoint, Error, Experts, Layer
from ._core import _check_free_memory, _count_workers, _needed_expert_bytes, _setting

log = logging.getLogger("hostmoe")

# A runtime's limit for one step is meant for a GPU. On the CPU, a long prompt's step can take many minutes.
STEP_SECONDS = 3600


def check_settings() -> None:
    """Refuses a bad value in the process that the user started, where otherwise a child would fail much later."""
    for name in ("THREADS", "LAYOUT", "LAYOUT_BUDGET", "PRECISE", "QUANTIZE", "KERNELS", "DRAFT", "LOOK_AHEAD"):
        _setting(f"HOSTMOE_{name}")
    for name in ("PROMPTS", "CACHE"):
        _setting(f"HOSTMOE_GPU_{name}")


def start_backend(
    gpu_drivers: int,
    *,
    fewest_workers: int = 1,
    threads: int = 0,
    nodes: Sequence[int] = (),
    rank: int = 0,
    ranks: int = 1,
    **options: Any,
) -> Backend:
    """Leaves a core to each of the runtime's threads that drive a GPU, unless the user has chosen the worker count.

    Such a thread spins, so a worker on its core would get only half of the time. On a host with many GPUs and few
    cores, the workers still keep half of the cores, and `fewest_workers` of them if there are so many.
    """
    if gpu_drivers > 0 and threads == 0 and _setting("HOSTMOE_THREADS") in (None, "0"):
        cores = _count_workers(nodes, rank, ranks)
        threads = max(cores - gpu_drivers, (cores + 1) // 2, min(cores, fewest_workers))
    return Backend(threads=threads, nodes=nodes, rank=rank, ranks=ranks, **options)


def stored_experts(
    checkpoint: Checkpoint, layer: int, *, if_known: Activation | None = None, if_unknown: Activation | None = None
) -> Experts:
    """Describes a layer's experts, with the activation that the runtime would compute, as far as it can tell us.

    In a family that hostmoe knows, `if_known` replaces the family's activation. An unknown family gets `if_unknown`.
    Without that, it is refused unless the user has set HOSTMOE_ACTIVATION, which never overrides what the runtime says.
    """
    try:
        # Stating an activation at once would also admit the families that hostmoe knows it cannot compute.
        experts = checkpoint.experts(layer)
    except Error as error:
        if error.kind != "unknown_architecture":
            raise
        if if_unknown is not None:
            if layer == checkpoint.layers[0]:
                log.warning("hostmoe does not know this architecture, and takes the runtime's word for its activation")
            return checkpoint.experts(layer, if_unknown)
        kind: Any = _setting("HOSTMOE_ACTIVATION") or ""
        try:
            stated = Activation(kind)
        except ValueError as refusal:
            advice = (
                f"In HOSTMOE_ACTIVATION, {refusal}" if kind else "HOSTMOE_ACTIVATION=swiglu states SiLU with a gate"
            )
            raise Error(f"{error}. {advice}", kind=error.kind) from None
        return checkpoint.experts(layer, if_known or stated)
    return experts if if_known is None else checkpoint.experts(layer, if_known)


def check_sizes(
    experts: Experts, wanted: tuple[int, int, int], source: str, *, count: int | None = None, padded: bool = False
) -> None:
    """Refuses the weights of another model. `wanted` has the runtime's expert count, hidden and intermediate size.

    `count` replaces that of `experts` where a map repeats some. With `padded`, the runtime may have added zeros to the
    intermediate size, so that it divides among the ranks.
    """
    found = experts.count if count is None else count, experts.hidden_size, experts.intermediate_size
    if found != wanted and not (padded and found[:2] == wanted[:2] and found[2] < wanted[2]):
        raise Error(
            f"{source}: the expert count, hidden size and intermediate size are {found}, but the model's are {wanted}",
            kind="invalid_argument",
        )


@dataclass(frozen=True)
class PlannedLoad:
    """One layer, of which `backend` is to hold `count` experts. `options` will go to Backend.load."""

    backend: Backend
    experts: Experts
    count: int
    options: dict[str, Any] = field(default_factory=dict)

    def needed_bytes(self) -> int:
        """The memory without which the load would fail. It is 0 for weights that can stay in place."""
        options = self.options.get("layout"), self.options.get("quantize_bits")
        return self.count * _needed_expert_bytes(self.experts, *options)


def plan_model(loads: Collection[PlannedLoad], advice: str) -> None:
    """Tells the automatic layout how many layers will come, and refuses a model whose copy is needed and too large.

    Each load checks its own layer, but such a model would then be refused only after minutes.
    """
    for load in loads:
        load.backend._planned_layers = len(loads)
    if _setting("HOSTMOE_CHECK_MEMORY") == "0":
        return
    try:
        _check_free_memory(sum(load.needed_bytes() for load in loads))
    except Error as error:
        if error.kind != "out_of_memory":
            raise
        raise Error(f"{error}. {advice}", kind=error.kind) from None


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def describe_layouts(layers: Collection[Layer]) -> str:
    layouts = Counter(layer.layout for layer in layers)
    extra = sum(layer.extra_bytes for layer in layers) / 2**30
    words = {"widened": f"widened for {extra:.2f} GiB of that", "packed": "packed", "in_place": "in place"}
    return ", ".join(f"{layouts[layout]} {how}" for layout, how in words.items() if layout in layouts)


def announce(write: Callable[[str], None], backend: Backend, layers: Collection[Layer], what: str = "") -> None:
    """Writes the line by which users see that hostmoe is on. `what` replaces its words about the weights."""
    info, size = backend.info(), sum(layer.weight_bytes for layer in layers) / 2**30
    what = (
        what or f"holds the experts of {counted(len(layers), 'layer')} in {size:.2f} GiB ({describe_layouts(layers)})"
    )
    options = "; ".join(sorted({layer._options for layer in layers}))
    write(f"hostmoe {what}, and runs them on {counted(len(info.cpus), 'worker')} with {info.isa} ({options})")


def call_on_stream(
    layer: Layer,
    stream: Any,
    inputs: Sequence[Any],
    meanwhile: Callable[[], None] = lambda: None,
    guard: AbstractContextManager[None] = nullcontext(),  # noqa: B008 (it has no state)
    skipped: Any = None,
) -> Any:
    """Returns the layer's output, in stream order. The GPU runs what `meanwhile` enqueues while the CPU computes.

    Without a stream the inputs are the CPU's, and nothing overlaps.
    """
    if stream is None:
        output = layer.forward(*inputs, skipped_experts=skipped)
        meanwhile()
        return output
    needs_join = False
    try:
        with guard:
            layer.enqueue(stream, *inputs, skipped_experts=skipped)
        needs_join = True
        meanwhile()
        needs_join = False
        with guard:
            return layer.join(stream)
    except BaseException as error:
        # Without a join, the layer would refuse every later batch. Ctrl-C may have come just after the enqueue. But if
        # the layer has refused the batch, one that it has on this stream is another thread's.
        if needs_join or not isinstance(error, Exception):
            with suppress(Error), guard:
                layer.join(stream)
        raise


class StreamFailures:
    """Lets a server check, before it hands out a step's tokens, that no call on a stream has failed and given NaN.

    The server must ask, because a graph's replay makes no call that could raise. A failure is final, since the cache of
    prefixes now holds NaN. A backend raises it only once, in whichever thread comes first. So where one thread enqueues
    the next step and another hands out tokens, the calls go in a `with` block of this, which keeps the error for both.
    """

    def __init__(self) -> None:
        self.backends: weakref.WeakSet[Backend] = weakref.WeakSet()
        self._lock = threading.Lock()
        self._error: Error | None = None

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Error) and self._error is None:
            self._error = error
        self._lock.release()

    def check(self) -> None:
        """Raises if a call on any of `backends` has failed so far."""
        with self:
            if self._error is not None:
                raise self._error
            for backend in self.backends:
                backend.check_streams()
