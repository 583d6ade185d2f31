"""Chooses the stream for each call, and keeps track of the sums that one layer defers to the next."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from .. import Error


@functools.cache
def side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


def torch_stream(handle: int, device: torch.device) -> torch.cuda.Stream:
    if handle == 0:  # ExternalStream(0) is a new stream, not the default one.
        return torch.cuda.default_stream(device)
    return torch.cuda.ExternalStream(handle, device)  # type: ignore[no-untyped-call]


class Deferral:
    """What the layers on one backend share.

    The fork gives each layer a stream of its own. Their calls all go through one side stream, because a deferred sum
    goes to the next call on the same stream, and because each stream that a graph uses costs it a host node.
    """

    def __init__(self) -> None:
        self.layers_have_own_streams = False
        self._any_layer_defers = False
        self._last_layer = -1
        self._owed_on: int | None = None

    def add_layer(self, layer: int, defers: bool) -> None:
        self._last_layer = max(self._last_layer, layer)
        self._any_layer_defers |= defers

    def may_defer(self, layer: int) -> bool:
        """No call follows the last layer with experts, which need not be the last that SGLang knows of."""
        return layer < self._last_layer

    @contextmanager
    def stream_for(self, callers: int, states: torch.Tensor) -> Iterator[int]:
        """Work on it is ordered as if it were on the caller's."""
        if not (self.layers_have_own_streams and (states.is_cuda or self._any_layer_defers)):
            yield callers
            return
        side, outer = side_stream(states.device), torch_stream(callers, states.device)
        side.wait_stream(outer)
        try:
            # Unless the stream is current, the layer must keep a call's tensors for as long as its graph lives.
            with torch.cuda.stream(side):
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
