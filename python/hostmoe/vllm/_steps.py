"""Stops a step whose experts have failed on the stream, before its NaN becomes tokens."""

from collections.abc import Callable
from typing import Any

from vllm.v1.outputs import AsyncModelRunnerOutput

from .._runtimes import StreamFailures

failures = StreamFailures()  # Only the first rank has a backend to put in it.
is_profiling = False  # vLLM is running a step only to see how much memory it takes.


class CheckedOutput(AsyncModelRunnerOutput):  # type: ignore[misc]
    """A step that the GPU may still be working on."""

    def __init__(self, output: Any) -> None:
        self._output = output

    def get_output(self) -> Any:
        output = self._output.get_output()
        failures.check()
        return output

    def get_kv_connector_output(self) -> Any:
        return self._output.get_kv_connector_output()


def checking(step: Callable[..., Any]) -> Callable[..., Any]:
    """For a worker's method that may return a step's tokens."""

    def checked_step(*arguments: Any, **keywords: Any) -> Any:
        output = step(*arguments, **keywords)
        if isinstance(output, AsyncModelRunnerOutput):
            return CheckedOutput(output)
        failures.check()
        return output

    return checked_step
