"""Who takes part for a format, and in which configurations."""

import sys
from collections.abc import Iterator
from pathlib import Path

from .engine import Entry

WIDENED_FORMATS = ("iq1", "iq2", "iq3")

# AMXInt8_MOE and AMXInt4_MOE round the weights again, by channel. Their errors show it.
KT_CLASSES = {
    "bf16": ["MOE", "AMXBF16_MOE", "AVX2BF16_MOE"],
    "fp8": ["AMXFP8_MOE", "AMXFP8PerChannel_MOE", "AVX2FP8_MOE"],
    "mxfp4": ["AMXFP4_KGroup_MOE", "AVX2MXFP4_MOE"],
    "int4": [
        *("AMXInt4_KGroup_MOE", "AMXInt4_KGroupBlocked_MOE", "AVX2RawInt4_MOE", "AVXVNNI256RawInt4_MOE"),
        *("AVX2GPTQInt4_MOE", "AVXVNNI256GPTQInt4_MOE", "AVXVNNI256GPTQInt4Packed_MOE"),
    ],
    "q8_0": ["MOE", "AMXInt8_MOE"],
    "q4_0": ["MOE", "AMXInt4_MOE"],
}
KT_PEAK_MEMORY = {"AMXInt8_MOE": 3, "AMXInt4_MOE": 4.7}


def entries(format: str, build: Path, deps: Path, others: list[list[str]]) -> Iterator[Entry]:
    """Each of `others` is a name, a library that implements engine.hpp, and its configurations."""
    python = sys.executable
    ours = str(build / "hostmoe_engine.so")
    widens = format.startswith(WIDENED_FORMATS)
    yield Entry("hostmoe", "automatic", "native", ours, python, peak_memory=1.7 if widens else 1)
    yield Entry("hostmoe", "in_place", "native", ours, python, peak_memory=1)
    if widens:
        yield Entry("hostmoe", "packed", "native", ours, python, peak_memory=1)
    for name, library, *configurations in others:
        yield from (Entry(name, configuration, "native", library, python) for configuration in configurations)
    for buffer in ("CPU", "CPU_REPACK", "AMX"):
        yield Entry("ggml", buffer, "native", str(build / "ggml_engine.so"), python)
    for method in KT_CLASSES.get(format, ["MOE"]):
        peak = KT_PEAK_MEMORY.get(method, 2.3 if "GPTQ" in method else 1.2)
        yield Entry("kt-kernel", method, "kt", str(deps / "kt/kt_kernel"), python, peak_memory=peak)
    if format == "bf16":
        pytorch = str(deps / "pytorch/bin/python")
        for implementation in ("eager", "grouped_mm"):
            yield Entry("transformers", implementation, "torch_experts", "", pytorch, peak_memory=1.1)
