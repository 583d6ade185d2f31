"""Small layers, and what they should give."""

import mmap
import subprocess
import sys
import textwrap
from pathlib import Path

import gguf
import numpy as np

import hostmoe

HIDDEN, INTERMEDIATE, EXPERTS, TOP_K = 64, 96, 6, 2


def random_weights(seed=0, experts=EXPERTS, hidden=HIDDEN, intermediate=INTERMEDIATE):
    random = np.random.default_rng(seed)
    shapes = (intermediate, hidden), (intermediate, hidden), (hidden, intermediate)
    return [random.standard_normal((experts, *shape), np.float32) / 8 for shape in shapes]


def random_call(tokens=5, seed=0, experts=EXPERTS, hidden=HIDDEN):
    random = np.random.default_rng(seed + 100)
    ids = random.random((tokens, experts)).argsort()[:, :TOP_K].copy()
    return [random.standard_normal((tokens, hidden), np.float32), ids, random.random((tokens, TOP_K), np.float32) + 0.1]


def swiglu(gate, up):
    return gate / (1 + np.exp(-gate)) * up


def reference(weights, states, ids, router_weights, activate=swiglu):
    gate, up = (np.einsum("tkih,th->tki", np.float64(matrix)[ids], states) for matrix in weights[:2])
    return np.einsum("tkhi,tki,tk->th", np.float64(weights[2])[ids], activate(gate, up), router_weights)


def error_of(actual, expected):
    return np.linalg.norm(np.asarray(actual) - expected) / np.linalg.norm(expected)


def held_bytes(weights, bits):
    """What so many weights take in memory, which comes in whole pages."""
    return -(-weights * bits / 8 // mmap.PAGESIZE) * mmap.PAGESIZE


def small_layer(**options):
    return hostmoe.Backend(**options).load(hostmoe.Experts(*random_weights()), precise=True)


def write_gguf(path, layers, architecture="qwen3moe", kind=gguf.GGMLQuantizationType.Q8_0, extra=None):
    """`layers` has gate, up and down by layer. Returns the same as the file holds them."""
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_expert_used_count(TOP_K)
    stored = {layer: [] for layer in layers}
    for layer, weights in layers.items():
        for name, matrix in zip(("gate", "up", "down"), weights, strict=True):
            data = gguf.quantize(np.ascontiguousarray(matrix), kind)
            writer.add_tensor(f"blk.{layer}.ffn_{name}_exps.weight", data, raw_dtype=kind)
            stored[layer].append(gguf.dequantize(data, kind))
    for name, values in (extra or {}).items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return stored


def write_program(folder, text):
    """It can use all of this module."""
    program = folder / "program.py"
    preamble = f"import sys\nsys.path.append({str(Path(__file__).parent)!r})\n"
    program.write_text(preamble + textwrap.dedent(text).replace("# support\n", "from support import *\n"))
    return program


def run_program(folder, text, *arguments, status=0, **options):
    """The time-out is for hangs."""
    # A shell's background job would pass on that it ignores Ctrl-C.
    command = ["env", "--default-signal=INT", sys.executable, write_program(folder, text), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200, check=False, **options)
    assert result.returncode == status, result.stderr
    return result
