"""The entry points that serving runtimes call in each of their processes. They do nothing until the user asks."""

import os
from importlib import import_module


def _register(runtime: str) -> None:
    if os.environ.get(f"HOSTMOE_{runtime.upper()}", "") not in ("", "0"):
        import_module(f"hostmoe.{runtime}._plugin").register()


def sglang() -> None:
    _register("sglang")


def vllm() -> None:
    _register("vllm")
