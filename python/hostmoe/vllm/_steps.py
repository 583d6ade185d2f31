"""Stops a step whose experts have failed on the stream, before its NaN becomes tokens.

A graph's replay makes no call that could raise. The error ends the engine, whose cache of prefixes now holds NaN.
"""

from collections.abc import Callable
from typing import Any

from vllm.v1.outputs import AsyncModelRunnerOutput

from .. import Backend
from .._runtimes import StreamFailures

failures = StreamFailures()
watched: set[Backend] = set()  # Only the first rank has one.


def check_failures() -> None:
    for backend in watched:
        failures.check(backend)


class CheckedOutput(AsyncModelRunnerOutput):  # type: ignore[misc]
    """A step that the GPU may still be working on."""

    def __init__(self, output: Any) -> None:
        self._output = output

    def get_output(self) -> Any:
        output = self._output.get_output()
        check_failures()
        return output

    def get_kv_connector_output(self) -> Any:
        return self._output.get_kv_connector_output()


def checking(step: Callable[..., Any]) -> Callable[..., Any]:
    """For a worker's method that may return a step's tokens."""

    def checked_step(*arguments: Any, **keywords: Any) -> Any:
        output = step(*arguments, **keywords)
        if isinstance(output, AsyncModelRunnerOutput):
            return CheckedOutput(output)
        check_failures()
        return output

    return checked_step
