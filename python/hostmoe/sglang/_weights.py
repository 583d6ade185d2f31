"""From kt-kernel's `method` and `weight_path` to a checkpoint."""

import functools
from pathlib import Path

from .. import Checkpoint, Error, Experts
from .._gguf import is_hub_file, only_gguf_model

# These read a checkpoint as it was published. Its files say how it is encoded, so the name decides nothing more.
METHODS = ("BF16", "FP8", "FP8_PERCHANNEL", "GPTQ_INT4", "LLAMAFILE", "MXFP4", "MXFP8", "NVFP4", "RAWINT4")
CONVERTED_METHODS = ("AMXINT4", "AMXINT8", "MOE_INT4", "MOE_INT8")


def check_method(method: str | None) -> None:
    """Refuses a --kt-method that hostmoe cannot serve. With None, the checkpoint's files decide."""
    if method in CONVERTED_METHODS:
        raise ValueError(
            f"method {method} reads weights that kt-kernel has converted, and hostmoe does not. Point --kt-weight-path "
            "at the published checkpoint and name its method, or use LLAMAFILE with a GGUF file such as Q4_K_M or Q8_0"
        )
    if method == "SYCL_GPTQ_INT4":
        raise ValueError("method SYCL_GPTQ_INT4 runs on a GPU: use GPTQ_INT4 for the same checkpoint on the CPU")
    if method is not None and method not in METHODS:
        raise ValueError(f"method must be one of {', '.join(METHODS)}, not {method!r}")


def is_gguf(weight_path: str, method: str | None) -> bool:
    path = Path(weight_path)
    if path.is_file():
        return not is_hub_file(path)
    if not path.is_dir():  # On a further host, the file need not exist.
        return path.suffix == ".gguf" or method == "LLAMAFILE"
    return method == "LLAMAFILE" if method else any(path.glob("*.gguf")) and not any(path.glob("*.safetensors"))


@functools.lru_cache(maxsize=1)  # Every layer asks for the same checkpoint.
def open_checkpoint(weight_path: str, method: str | None) -> Checkpoint:
    path = Path(weight_path)
    is_folder_of_gguf = path.is_dir() and is_gguf(weight_path, method)
    return Checkpoint(only_gguf_model(path, "--kt-weight-path") if is_folder_of_gguf else path)


def check_router_scales(experts: Experts, weight_path: str) -> None:
    if experts.includes_router_scales:
        raise Error(
            f"the experts in {weight_path} include their router's scales, which SGLang would apply a second time: "
            "take them from the model's safetensors",
            kind="unsupported",
        )


def stored_types(checkpoint: Checkpoint, layer: int) -> set[str]:
    return {tensor.type for tensor in checkpoint.tensors(layer, 0)}
