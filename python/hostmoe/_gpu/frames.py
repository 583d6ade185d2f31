"""Experts in the GPU's memory, as tensors. hostmoe/gpu_types.hpp defines the layout."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .. import Layer
from .._core import _frame_layout

FLOAT_TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
CODE_TYPES = FLOAT_TYPES | {"fp8": torch.float8_e4m3fn}
SCALE_TYPES = FLOAT_TYPES | {"e4m3": torch.float8_e4m3fn, "e8m0": torch.uint8}

Place = tuple[int, int]  # An array's offset and its bytes, for one frame.


class MatrixLayout(NamedTuple):
    format: str
    rows: int
    columns: int
    bits: int
    group_rows: int
    group_columns: int
    scale_type: str
    codes: Place
    scales: Place
    zero_points: Place
    row_scales: Place
    bias: Place


class Layout(NamedTuple):
    gate_up: MatrixLayout
    down: MatrixLayout
    frame_bytes: int
    activation: str
    limit: float | None
    alpha: float
    router_weight_on_input: bool

    @property
    def weights(self) -> int:
        return sum(matrix.rows * matrix.columns for matrix in (self.gate_up, self.down))

    @property
    def formats(self) -> str:
        return " and ".join(dict.fromkeys((self.gate_up.format, self.down.format)))


def layout_of(layer: Layer) -> Layout:
    gate_up, down, size, activation, on_input = _frame_layout(layer)
    limit = activation.limit if math.isfinite(activation.limit) else None
    return Layout(MatrixLayout(*gate_up), MatrixLayout(*down), size, activation.kind, limit, activation.alpha, on_input)


@dataclass(frozen=True)
class Matrix:
    """The first two dimensions of each tensor are the frame and the row, or the group of rows."""

    layout: MatrixLayout
    codes: torch.Tensor
    scales: torch.Tensor | None = None
    zero_points: torch.Tensor | None = None
    row_scales: torch.Tensor | None = None
    bias: torch.Tensor | None = None

    def select(self, frames: slice | torch.Tensor) -> "Matrix":
        def part(tensor: torch.Tensor | None) -> torch.Tensor | None:
            # Not every version of PyTorch can index 8-bit floats.
            return None if tensor is None else tensor.view(torch.uint8)[frames].view(tensor.dtype)

        codes, *others = map(part, (self.codes, self.scales, self.zero_points, self.row_scales, self.bias))
        assert codes is not None
        return Matrix(self.layout, codes, *others)


@dataclass(frozen=True)
class Bank:
    layout: Layout
    gate_up: Matrix
    down: Matrix

    @property
    def frames(self) -> int:
        return len(self.down.codes)

    def select(self, frames: slice | torch.Tensor) -> "Bank":
        return Bank(self.layout, self.gate_up.select(frames), self.down.select(frames))


def bank_in(memory: torch.Tensor, layout: Layout, frames: int) -> Bank:
    """Views the start of these bytes as so many frames."""

    def array(place: Place, dtype: torch.dtype, *shape: int) -> torch.Tensor | None:
        offset, size = place
        return memory[frames * offset : frames * (offset + size)].view(dtype).view(frames, *shape) if size else None

    def matrix(of: MatrixLayout) -> Matrix:
        codes = array(of.codes, CODE_TYPES.get(of.format, torch.uint8), of.rows, -1)
        assert codes is not None
        groups = of.rows // max(of.group_rows, 1), -1
        return Matrix(
            of,
            codes,
            array(of.scales, SCALE_TYPES.get(of.scale_type, torch.uint8), *groups),
            array(of.zero_points, torch.uint8, *groups),
            array(of.row_scales, torch.float32, of.rows),
            array(of.bias, torch.float32, of.rows),
        )

    return Bank(layout, matrix(layout.gate_up), matrix(layout.down))
