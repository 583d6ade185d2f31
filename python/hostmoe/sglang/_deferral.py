"""A deferred sum goes to the next call on the same stream, but the fork gives each layer a stream of its own."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from .. import Error


@functools.cache
def side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


class Deferral:
    """Chooses the stream for the calls of all layers on one backend."""

    def __init__(self) -> None:
        self.uses_side_stream = False
        self._owed_on: int | None = None

    @contextmanager
    def stream_for(self, callers: int, device: torch.device) -> Iterator[int]:
        """Work on it is ordered as if it were on the caller's."""
        if not self.uses_side_stream:
            yield callers
            return
        side, outer = side_stream(device), torch.cuda.ExternalStream(callers, device)  # type: ignore[no-untyped-call]
        side.wait_stream(outer)
        try:
            yield side.cuda_stream
        finally:
            outer.wait_stream(side)

    def note_call(self, stream: int, defers: bool) -> None:
        if self._owed_on not in (None, stream):
            raise Error(
                "the layer before deferred experts on another stream: leave out --kt-max-deferred-experts-per-token",
                kind="invalid_argument",
            )
        self._owed_on = stream if defers else None
