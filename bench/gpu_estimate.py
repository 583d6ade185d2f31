#!/usr/bin/env python3
"""Estimates how fast Qwen3-235B-A22B reads a prompt, with its experts in 4 bits, on the CPU, streamed, or split.

The workers' rates are measured here and scaled to the stated cores and memory. The link and the GPU are only stated.
The split is the product's own. The routing is taken to be even, which is the worst case for a split.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from hostmoe._core import _frame_layout, _split_prompt
from safetensors.numpy import save_file

import hostmoe

LAYERS, EXPERTS, TOP_K, HIDDEN, WIDTH, GROUP = 94, 128, 8, 4096, 1536, 128
ATTENTION_WEIGHTS, QUERY_SIZE = 71e6, 8192  # of one layer
MEASURED_EXPERTS, MANY_ROUTES, ROUNDS = 32, 64, 7
WAVE_BYTES, CALL_SECONDS, WORTHWHILE = 256 << 20, 300e-6, 0.8
MATRICES: tuple[Literal["gate", "up", "down"], ...] = ("gate", "up", "down")


class Rates(NamedTuple):
    cpu_expert: float
    cpu_route: float
    cpu_write: float
    upload: float
    gpu_expert: float
    gpu_route: float
    gpu_call: float


def random_layer(backend: hostmoe.Backend) -> hostmoe.Layer:
    random, tensors = np.random.default_rng(0), {}
    for expert in range(MEASURED_EXPERTS):
        for name, (rows, columns) in zip(MATRICES, [(WIDTH, HIDDEN)] * 2 + [(HIDDEN, WIDTH)], strict=True):
            prefix = f"model.layers.0.mlp.experts.{expert}.{name}_proj"
            tensors[f"{prefix}.qweight"] = random.integers(-(2**31), 2**31, (columns // 8, rows), np.int32)
            tensors[f"{prefix}.scales"] = np.full((columns // GROUP, rows), 0.01, np.float16)
            tensors[f"{prefix}.qzeros"] = np.full((columns // GROUP, rows // 8), 0x77777777, np.int32)
    quantization = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True}
    with tempfile.TemporaryDirectory() as folder:
        save_file(tensors, Path(folder, "model.safetensors"))
        Path(folder, "config.json").write_text(
            json.dumps({"model_type": "qwen3_moe", "quantization_config": quantization})
        )
        return backend.load(hostmoe.Checkpoint(folder).experts(0), layout="packed")


def seconds_for_each_expert(work: Callable[[], object]) -> float:
    times = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times) / MEASURED_EXPERTS


def measure(layer: hostmoe.Layer) -> tuple[float, float, float]:
    """Returns the first three of the rates."""

    def compute(routes: int) -> float:
        ids = (np.arange(MEASURED_EXPERTS * routes) % MEASURED_EXPERTS).reshape(-1, TOP_K)
        states, weights = np.ones((len(ids), HIDDEN), np.float32), np.ones(ids.shape, np.float32)
        return seconds_for_each_expert(lambda: layer.forward(states, ids, weights))

    def arrays_for(name: Literal["gate", "up", "down"]) -> list[np.ndarray | None]:
        return [np.zeros(size, np.uint8) if size else None for size in layer.copy_bytes(hostmoe.MatrixCopy(0, name))]

    ring = [{name: arrays_for(name) for name in MATRICES} for _ in range(4)]

    def write() -> None:
        for expert in range(MEASURED_EXPERTS):
            segment = ring[expert % len(ring)]
            layer.write_experts([hostmoe.MatrixCopy(expert, name, *segment[name]) for name in MATRICES]).wait()

    return compute(1), compute(MANY_ROUTES) / MANY_ROUTES, seconds_for_each_expert(write)


def layer_seconds(tokens: int, rates: Rates, frames: int, link: float, flops: float) -> list[float]:
    """On the CPU alone; streamed from pinned memory, with no overlap and with a link that is never idle; and split."""
    routes = tokens * TOP_K // EXPERTS
    attention = (2 * ATTENTION_WEIGHTS + 2 * QUERY_SIZE * tokens) * tokens / flops
    round_trip = 2 * 2 * tokens * HIDDEN / link
    on_cpu = attention + round_trip + EXPERTS * max(rates.cpu_expert, routes * rates.cpu_route)
    copies, kernels = EXPERTS * rates.upload, attention + EXPERTS * (rates.gpu_expert + routes * rates.gpu_route)

    # Ours goes no faster than the workers write. Up to two waves are sent ahead, and attention hides some of that.
    ours = rates._replace(upload=max(rates.upload, rates.cpu_write))

    def split(ahead: int) -> tuple[list[int], float]:
        return _split_prompt([routes] * EXPERTS, [each < ahead for each in range(EXPERTS)], ours, frames, round_trip)

    ahead = min(2 * frames, len(split(0)[0]) // 2)
    together = max(attention, ahead * ours.upload) + split(ahead)[1]
    return [on_cpu, copies + kernels, max(copies, kernels), together if together < WORTHWHILE * on_cpu else on_cpu]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cores", type=int, default=16)
    parser.add_argument("--memory", type=float, default=80, help="GB/s")
    parser.add_argument("--link", type=float, default=25, help="GB/s")
    parser.add_argument("--gpu-memory", type=float, default=900, help="GB/s")
    parser.add_argument("--gpu-flops", type=float, default=100, help="TFLOP/s")
    parser.add_argument("--tokens", type=int, nargs="+", default=[128, 512, 1024, 2048, 4096, 8192], help="of a chunk")
    given = parser.parse_args()

    backend = hostmoe.Backend()
    layer = random_layer(backend)
    size, workers = _frame_layout(layer)[2], len(backend.info().cpus)
    expert, route, write = measure(layer)
    print(
        f"Measured on {workers} workers with {backend.info().isa}: {size / expert / 1e9:.1f} GB/s for one token, "
        f"{6 * HIDDEN * WIDTH / route / 1e9:.0f} GOP/s for many, and {size / write / 1e9:.1f} GB/s for writing"
    )
    share, read, flops = workers / given.cores, size / (given.memory * 1e9), given.gpu_flops * 1e12
    rates = Rates(
        max(expert * share, read),
        route * share,
        max(write * share, 2 * read),  # At worst, the ring leaves the cache.
        size / (given.link * 1e9),
        size / (given.gpu_memory * 1e9),
        6 * HIDDEN * WIDTH / flops,
        CALL_SECONDS,
    )
    columns = "chunk", "CPU alone", "streaming", "at its best", "hostmoe"
    print("Estimated tokens a second\n" + "".join(f"{name:>12}" for name in columns))
    for tokens in given.tokens:
        seconds = layer_seconds(tokens, rates, WAVE_BYTES // size, given.link * 1e9, flops)
        print(f"{tokens:12}" + "".join(f"{tokens / LAYERS / each:12.0f}" for each in seconds))


if __name__ == "__main__":
    main()
