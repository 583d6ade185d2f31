"""The GGUF file from which a serving runtime takes its experts, while all other weights come from the safetensors."""

import functools
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from . import Checkpoint, Error
from ._core import _setting


def only_gguf_model(folder: Path, setting: str) -> Path:
    later_part = re.compile(r"-(?!00001)\d{5}-of-\d{5}\.gguf$")
    files = sorted(folder.glob("*.gguf"))
    models = [file for file in files if not later_part.search(file.name) and "mmproj" not in file.name]
    if len(models) != 1:
        raise Error(f"{folder} holds {len(models)} GGUF models: name one file in {setting}", kind="invalid_argument")
    return models[0]


def is_hub_file(path: Path) -> bool:
    """A Checkpoint reads any other file as GGUF. Ollama's have no suffix."""
    return path.suffix in (".json", ".safetensors")


def gguf_setting() -> str | None:
    return _setting("HOSTMOE_GGUF")


@functools.lru_cache(maxsize=1)  # Every layer asks for the same file.
def open_gguf(setting: str) -> Checkpoint:
    """Takes the value of HOSTMOE_GGUF."""
    path = Path(setting)
    if not path.exists():
        raise Error(f"HOSTMOE_GGUF names {path}, which does not exist", kind="bad_file")
    if path.is_dir():
        path = only_gguf_model(path, "HOSTMOE_GGUF")
    if is_hub_file(path):
        raise Error(f"HOSTMOE_GGUF names {path}, which is no GGUF file", kind="bad_file")
    try:
        gguf = Checkpoint(path)
    except Error as error:
        raise Error(f"HOSTMOE_GGUF: {error}", kind=error.kind) from None
    if not gguf.layers:
        raise Error(f"HOSTMOE_GGUF names {path}, which holds no experts", kind="bad_file")
    return gguf


def stated_numbers(settings: Any, pattern: str) -> set[int]:
    """The whole numbers that a configuration of transformers has under names which match."""
    return {value for name, value in settings.to_dict().items() if re.search(pattern, name) and type(value) is int}


def check_layers(gguf: Checkpoint, numbers: Iterable[int], main_layers: int, settings: Any) -> None:
    """Refuses a file with experts in other layers than `numbers`, which the sizes of each layer would not show."""
    # A head that drafts tokens follows the last layer, even in some models whose settings do not mention it.
    heads = max({1} | stated_numbers(settings, "nextn|mtp"))
    if further := set(gguf.layers) - {*numbers, *range(main_layers, main_layers + heads)}:
        raise Error(
            f"{gguf.files[0]} is of another model: it has experts in layer {max(further)}, where this one has none",
            kind="invalid_argument",
        )


def check_other_weights(config: Any) -> None:
    """These methods scale or rotate the experts' inputs, and make up for it in weights that a GGUF file replaces."""
    holders = config, config.get_text_config()
    settings: Any = next((found for each in holders if (found := getattr(each, "quantization_config", None))), {})
    settings = settings if isinstance(settings, dict) else settings.to_dict()
    method = f"{settings.get('quant_method')} {settings.get('quant_algo')}".lower()
    if "awq" in method:
        cause = "AWQ"
    elif method.endswith("_sq"):
        cause = "SmoothQuant"
    elif settings.get("transform_config"):
        cause = "a transform_config"
    elif re.search("awq|smooth|rotation|quarot", str(settings.get("algo_config")).lower()):
        cause = "Quark's algo_config"
    else:
        return
    raise Error(
        f"this model's other weights were changed by {cause}, and fit only its own experts: with a GGUF file, use "
        "the model from which that file was made",
        kind="unsupported",
    )
