"""The entry points that serving runtimes call in each of their processes. They do nothing until the user asks."""

from importlib import import_module

from ._core import _setting


def _register(runtime: str) -> None:
    if _setting(f"HOSTMOE_{runtime.upper()}") == "1":
        import_module(f"hostmoe.{runtime}._plugin").register()


def sglang() -> None:
    _register("sglang")


def vllm() -> None:
    _register("vllm")
