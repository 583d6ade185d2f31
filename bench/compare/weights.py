"""Draws normal weights and encodes them. GGUF types go through ggml's quantizer and the gguf package's decoder."""

import ctypes
from pathlib import Path

import gguf
import numpy as np

from .problem import EXPERT_STEP, Array, Matrix, Problem, Shape, from_bf16, to_bf16

POOL_ROWS = 128
OWN_BLOCKS = {"fp8": 1, "int4": 32}
GGUF_TYPES = {kind.name.lower(): kind for kind in gguf.GGMLQuantizationType}

Encoded = tuple[Array, Array, float]


def block_columns(format: str) -> int:
    return OWN_BLOCKS.get(format) or gguf.GGML_QUANT_SIZES[GGUF_TYPES[format]][0]


def encode_fp8(values: Array) -> Encoded:
    """One scale for all, which every arrangement of scales can express."""
    codes = np.arange(127)
    levels = np.where(codes < 8, codes, (8 + codes % 8) * 2.0 ** (codes // 8 - 1)) / 512
    scale = float(np.float32(np.abs(values).max() / levels[-1]))
    nearest = np.searchsorted((levels[1:] + levels[:-1]) / 2, np.abs(values) / scale)
    return (nearest + 128 * (values < 0)).astype(np.uint8), np.copysign(levels[nearest] * scale, values), scale


def encode_int4(values: Array) -> Encoded:
    blocks = values.reshape(len(values), -1, 32)
    scales = to_bf16(np.abs(blocks).max(axis=2, keepdims=True) / 7)
    steps = np.rint(blocks / from_bf16(scales))
    codes = (steps + 8).astype(np.uint8)
    encoded = np.concatenate([scales.view(np.uint8), codes[..., :16] | codes[..., 16:] << 4], axis=2)
    return encoded.reshape(len(values), -1), (steps * from_bf16(scales)).reshape(values.shape), 1.0


def encode_gguf(values: Array, format: str, ggml: Path) -> Encoded:
    kind = GGUF_TYPES[format]
    encoded = np.empty(gguf.quants.quant_shape_to_byte_shape(values.shape, kind), np.uint8)
    importance = np.ones(values.shape[1], np.float32)
    quantize = ctypes.CDLL(str(ggml)).ggml_quantize_chunk
    quantize.argtypes = [ctypes.c_int, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 3, ctypes.c_void_p]
    quantize(kind, values.ctypes.data, encoded.ctypes.data, 0, *values.shape, importance.ctypes.data)
    return encoded, gguf.quants.dequantize(encoded, kind), 1.0


def draw_problem(shape: Shape, format: str, skew: float, ggml: Path) -> Problem:
    random = np.random.default_rng(1)

    def draw(rows: int, columns: int) -> Matrix:
        values = random.normal(0, columns**-0.5, (POOL_ROWS, columns)).astype(np.float32)
        own = {"fp8": encode_fp8, "int4": encode_int4}.get(format)
        encoded, decoded, scale = own(values) if own else encode_gguf(values, format, ggml)
        picks = random.integers(POOL_ROWS, size=rows + EXPERT_STEP * (shape.experts - 1))
        return Matrix(encoded, decoded.astype(np.float32), scale, picks, rows)

    first = shape.intermediate, shape.hidden
    return Problem(shape, format, skew, draw(*first), draw(*first), draw(shape.hidden, shape.intermediate))
