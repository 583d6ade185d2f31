"""KTransformers' kt-kernel. A configuration is one of the classes that its methods choose from.

Its extension is called directly: the wrappers above it read checkpoints and CUDA streams, and pin an old PyTorch.
"""

import importlib.util
import os
from pathlib import Path
from typing import Any

import numpy as np

from .engine import CannotRun, Entry, Prepared
from .problem import EXPERT_STEP, Array, Batch, Matrix, Problem, from_bf16, to_bf16

FP8_BLOCK = 128

# On one node these compute from the source, which must then stay, and hold each expert apart.
IN_PLACE = ("MOE", "AVX2RawInt4_MOE")


def load_extension(package: Path) -> Any:
    spec = importlib.util.spec_from_file_location("cpu_detect", package / "_cpu_detect.py")
    if spec is None or spec.loader is None or not package.is_dir():
        raise CannotRun("not installed")
    detect = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(detect)
    return detect.initialize()[0]


def codes_and_scales(matrix: Matrix, format: str) -> tuple[Array, Array]:
    """The pool as safetensors hold it: 4-bit codes in the order of their columns, and bf16 scales apart."""
    blocks = matrix.encoded.reshape(len(matrix.encoded), -1, 17 if format == "mxfp4" else 18)
    codes = np.concatenate([blocks[..., -16:] & 15, blocks[..., -16:] >> 4], axis=2).reshape(len(blocks), -1)
    scales = blocks[..., 0].astype(np.uint16) << 7 if format == "mxfp4" else blocks.view(np.uint16)[..., 0]
    return codes[:, ::2] | codes[:, 1::2] << 4, scales


def expert_arrays(matrix: Matrix, problem: Problem, method: str) -> tuple[list[Array], list[Array]]:
    """Each expert's weights and scales."""
    experts = range(problem.shape.experts)

    def views(pool: Array) -> list[Array]:
        if method in IN_PLACE:
            return list(matrix.stacked(pool, len(experts)))
        rows = pool[matrix.picks]
        return [rows[expert * EXPERT_STEP :] for expert in experts]

    def transposed(pool: Array) -> list[Array]:
        return [np.ascontiguousarray(pool[matrix.picks_of(expert)].T) for expert in experts]

    if problem.format in ("bf16", "fp8"):
        count = matrix.rows if "PerChannel" in method else -(matrix.rows // -FP8_BLOCK) * matrix.decoded.shape[1]
        return views(matrix.encoded), [np.full(count, matrix.scale, np.float32)] * len(experts)
    codes, scales = codes_and_scales(matrix, problem.format)
    if "GPTQ" in method:
        return transposed(codes.view(np.int32)), transposed(from_bf16(scales))
    return views(codes), views(scales)


class Engine:
    def __init__(self, entry: Entry, problem: Problem, threads: int, most_tokens: int) -> None:
        extension = load_extension(Path(entry.location))
        method = entry.configuration
        cpus = sorted(os.sched_getaffinity(0))
        if threads >= len(cpus):  # its times would be those of the scheduler's slices
            raise CannotRun("its caller spins beside its workers, and needs a CPU too: lower --threads")
        if not hasattr(extension.moe, method):
            raise CannotRun("not built for this CPU")
        if "AVXVNNI" in method and "avx_vnni" not in Path("/proc/cpuinfo").read_text():
            raise CannotRun("the CPU lacks AVX-VNNI")
        if method == "MOE" and problem.shape.intermediate % 256 != 0:
            raise CannotRun("LLAMAFILE wants an intermediate size that is a multiple of 256")
        pool = extension.WorkerPoolConfig()
        pool.subpool_count, pool.subpool_numa_map, pool.subpool_thread_count = 1, [0], [threads]
        self.workers = extension.CPUInfer(pool)

        shape = problem.shape
        self.on_gpu = np.zeros(shape.experts, bool)
        config = extension.moe.MOEConfig(shape.experts, shape.top_k, *shape[:2], self.on_gpu.ctypes.data)
        config.pool, config.layer_idx, config.max_len = self.workers.backend_, 0, most_tokens
        if method == "MOE":
            sources = describe_gguf(config, problem, extension.kvcache.ggml_type)
        elif method in ("AMXInt4_MOE", "AMXInt8_MOE"):
            sources = describe_stacked(config, problem, [to_bf16(matrix.decoded) for matrix in problem.matrices])
        else:
            sources = describe_experts(config, problem, method)
        self.moe = getattr(extension.moe, method)(config)
        self.places = np.arange(shape.experts)
        self.workers.submit(self.moe.load_weights_task(self.places.ctypes.data))
        self.workers.sync()
        os.sched_setaffinity(0, cpus[threads:])  # it pins its workers to the first cores
        self.sources = sources if method in IN_PLACE else None

    def prepare(self, batch: Batch) -> Prepared:
        states = to_bf16(batch.hidden_states)
        ids, output = batch.expert_ids.astype(np.int64), np.zeros_like(states)
        self.arrays = np.array([len(states)], np.int32), ids, batch.router_weights, states, output
        tokens, *addresses = (array.ctypes.data for array in self.arrays)
        arguments = tokens, ids.shape[1], *addresses, False
        return Prepared(lambda: self.moe.forward(*arguments), ids, lambda: from_bf16(output))


# These point the configuration to the weights, and return what must stay alive until they are loaded.


def describe_stacked(config: Any, problem: Problem, pools: list[Array]) -> object:
    stacks = [matrix.stacked(pool, problem.shape.experts) for matrix, pool in zip(problem.matrices, pools, strict=True)]
    config.gate_proj, config.up_proj, config.down_proj = (stack.ctypes.data for stack in stacks)
    return stacks


def describe_gguf(config: Any, problem: Problem, types: Any) -> object:
    config.gate_type = config.up_type = config.down_type = getattr(types, problem.format.upper())
    config.hidden_type = types.BF16
    config.m_block, config.group_min_len, config.group_max_len = 32, 10, config.max_len  # as its wrapper sets them
    return describe_stacked(config, problem, [matrix.encoded for matrix in problem.matrices])


def describe_experts(config: Any, problem: Problem, method: str) -> object:
    if problem.format != "bf16":
        quantization = config.quant_config
        quantization.bits, quantization.group_size = (8, FP8_BLOCK) if problem.format == "fp8" else (4, 32)
        quantization.zero_point, quantization.per_channel = False, "PerChannel" in method
    sources = [expert_arrays(matrix, problem, method) for matrix in problem.matrices]
    for name, (weights, scales) in zip(("gate", "up", "down"), sources, strict=True):
        setattr(config, f"{name}_projs", [[array.ctypes.data for array in weights]])
        setattr(config, f"{name}_scales", [[array.ctypes.data for array in scales]])
    return sources
