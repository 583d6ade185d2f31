"""What Backend does in Python: progress bars and `with`."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Literal, TypeVar

from tqdm import tqdm

from . import _core

Progress = Callable[[int, int], object]
Self = TypeVar("Self", bound="Backend")


class Bar(tqdm):  # type: ignore[misc]
    monitor_interval = 0  # Otherwise tqdm starts a thread that wakes an idle process for ever.
    _lock = threading.RLock()  # tqdm's own lock starts a helper process under multiprocessing's spawn.


@contextmanager
def progress_bar(description: str, unit: str) -> Iterator[Progress]:
    """Gives a function that reports progress. The bar appears only on a terminal, and only after a second."""
    with Bar(desc=description, unit=unit, delay=1, leave=False, disable=None) as bar:

        def report(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield report


class Backend(_core.Backend):
    """Owns the workers. Its layers keep it alive; leaving a `with` block shuts it down."""

    _planned_layers = 0  # An adapter sets this for a runtime that then loads its layers one by one.

    def load(
        self,
        experts: _core.Experts,
        *,
        precise: bool | None = None,
        kernels: Literal["automatic", "builtin", "onednn"] | None = None,
        layout: Literal["automatic", "packed", "in_place", "widened"] | None = None,
        quantize_bits: int | None = None,
        expert_map: Iterable[int] = (),
        left_out: Iterable[int] = (),
        check_memory: bool = True,
        model_layers: int = 0,
        progress: Progress | None = None,
    ) -> _core.Layer:
        """Packs the weights, after which the arrays can go, unless they stay in place. Ctrl-C ends it.

        The options are those of the C++ LayerOptions, and the environment fills in those that are None.
        `progress(done, total)` replaces the progress bar, which a terminal shows after a second.
        """
        with ExitStack() as stack:
            report = progress or stack.enter_context(progress_bar("Packing experts", "expert"))
            chosen, layers = (list(expert_map), list(left_out)), model_layers or self._planned_layers
            return self._load(experts, precise, kernels, layout, quantize_bits, *chosen, check_memory, layers, report)

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shut_down(cancel=KeyboardInterrupt in exception)
