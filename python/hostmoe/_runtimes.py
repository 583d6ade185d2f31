"""What the adapters for transformers, vLLM and SGLang share."""

import os
import threading

from . import Backend, Error

# A runtime's limit for one step is meant for a GPU. On the CPU, a long prompt's step can take many minutes.
STEP_SECONDS = 3600


def is_precise() -> bool:
    """Whether HOSTMOE_PRECISE asks for activations that are not rounded."""
    value = os.environ.get("HOSTMOE_PRECISE", "")
    if value not in ("", "0", "1"):
        raise Error(f"HOSTMOE_PRECISE must be 0 or 1, not {value!r}", kind="invalid_argument")
    return value == "1"


class StreamFailures:
    """Keeps the error of a call on a stream, which a backend raises only once, in whichever thread asks first.

    Calls go in a `with` block of this. Otherwise the thread that enqueues the next step could take the error, and the
    one that hands out this step's tokens would find none.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._error: Error | None = None

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Error) and self._error is None:
            self._error = error
        self._lock.release()

    def check(self, backend: Backend) -> None:
        """Raises if any call has failed so far."""
        with self:
            if self._error is not None:
                raise self._error
            backend.check_streams()
