"""The interfaces, and the processes that each of them needs for a format."""

import ctypes
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..compare.engine import Entry

INTERFACES = ["c++", "c", "python", "stream", "llama.cpp", "llama.cpp-gpu", "transformers", "vllm", "sglang"]
BASE = "C++"  # The row that the others are held against.
SIMULATED = "Stream call, simulated"
TORCH_HOSTS = {"transformers", "vllm", "sglang"}
TORCH_PEAK_MEMORY = 2.5  # The hosts copy the experts to stack them, and again to rearrange them.

# The hosts stay on this machine, and on its CPU.
OFFLINE = {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}


@dataclass(frozen=True)
class Side(Entry):
    """One of hostmoe's interfaces, or a host's own path. `name` is its row, and `kind` a module of this package."""

    host: str = ""  # The rows of a host are held against its own paths.
    is_ours: bool = True
    variables: tuple[tuple[str, str], ...] = ()


def has_gpu() -> bool:
    try:
        return bool(ctypes.CDLL("libcuda.so.1").cuInit(0) == 0)
    except OSError:
        return False


def in_library(name: str, library: Path, **variables: str) -> Side:
    return Side(name, "default", "native", str(library), sys.executable, variables=(*variables.items(),))


def in_llama(name: str, build: Path, ours: str, *own: str) -> Iterator[Side]:
    """The configurations are those of ggml_engine.cpp."""
    where = "native", str(build / "ggml_engine.so"), sys.executable
    yield Side(name, ours, *where, host=name, variables=(("LD_PRELOAD", str(build / "libhostmoe-llama.so")),))
    yield from (Side(name, configuration, *where, host=name, is_ours=False) for configuration in own)


def in_torch(host: str, python: Path, package: Path, ours: dict[str, str], own: list[str]) -> Iterator[Side]:
    """`ours` has a configuration for each of our rows. The host's own paths cannot import hostmoe."""
    where, given = (f"in_{host.lower()}", "", str(python), TORCH_PEAK_MEMORY), (*OFFLINE.items(),)
    for name, configuration in ours.items():
        yield Side(name, configuration, *where, host=host, variables=(*given, ("PYTHONPATH", str(package))))
    yield from (Side(host, configuration, *where, host=host, is_ours=False, variables=given) for configuration in own)


def entries(interface: str, build: Path, deps: Path) -> Iterator[Side]:
    package = build / "python"
    match interface:
        case "c++":
            yield in_library(BASE, build / "cpp_engine.so")
        case "c":
            yield in_library("C", build / "c_engine.so")
        case "python":
            yield Side("Python", "default", "in_python", "", sys.executable, variables=(("PYTHONPATH", str(package)),))
        case "stream" if has_gpu():
            yield in_library("Stream call", build / "stream_engine.so")
        case "stream":
            yield in_library(SIMULATED, build / "stream_engine.so", LD_LIBRARY_PATH=str(build / "simulated-driver"))
        case "llama.cpp":
            yield from in_llama("llama.cpp", build, "loader", "mapped", "CPU_REPACK", "AMX")
        case "llama.cpp-gpu":
            yield from in_llama("llama.cpp beside a GPU", build, "products", "products")
        case "transformers":
            ours = {"transformers": "offloaded", "transformers, in place": "hostmoe"}
            yield from in_torch("transformers", deps / "pytorch/bin/python", package, ours, ["eager", "grouped_mm"])
        case "vllm":
            yield from in_torch("vLLM", deps / "vllm/bin/python", package, {"vLLM": "hostmoe"}, ["CPU kernels"])
        case "sglang":
            python = deps / "sglang/bin/python"
            yield from in_torch("SGLang", python, package, {"SGLang": "hostmoe"}, ["plain PyTorch"])
