"""From kt-kernel's `method` and `weight_path` to a checkpoint."""

import functools
import re
from pathlib import Path

from .. import Checkpoint, Error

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


def only_gguf_model(folder: Path) -> Path:
    later_part = re.compile(r"-(?!00001)\d{5}-of-\d{5}\.gguf$")
    files = sorted(folder.glob("*.gguf"))
    models = [file for file in files if not later_part.search(file.name) and "mmproj" not in file.name]
    if len(models) != 1:
        raise Error(
            f"{folder} holds {len(models)} GGUF models: name one file in --kt-weight-path", kind="invalid_argument"
        )
    return models[0]


@functools.lru_cache(maxsize=1)  # Every layer asks for the same checkpoint.
def open_checkpoint(weight_path: str, method: str | None) -> Checkpoint:
    path = Path(weight_path)
    is_gguf = method == "LLAMAFILE" if method else any(path.glob("*.gguf")) and not any(path.glob("*.safetensors"))
    return Checkpoint(only_gguf_model(path) if is_gguf and path.is_dir() else path)


def stored_types(checkpoint: Checkpoint, layer: int) -> set[str]:
    return {tensor.type for tensor in checkpoint.tensors(layer, 0)}
