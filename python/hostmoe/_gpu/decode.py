"""Turns encoded weights into floats with PyTorch's operators, for a runtime that has no kernel for their format.

The weights still cross the link in their own size. Each decoder gives groups of codes along a last dimension, with a
scale and an offset for each group.
"""

import functools
from collections.abc import Callable

import torch

from .. import Error
from .frames import FLOAT_TYPES, Bank, Matrix

Groups = tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]
E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def in_groups(values: torch.Tensor, size: int) -> torch.Tensor:
    return torch.unflatten(values, -1, (-1, size))


def fields(packed: torch.Tensor, bits: int, dimension: int) -> torch.Tensor:
    """Splits each byte along a new dimension, from the lowest bits up."""
    return torch.stack([(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], dimension)


@functools.cache
def e2m1_pairs(device: torch.device) -> torch.Tensor:
    """The values of each byte's two codes."""
    values = torch.tensor([*E2M1_VALUES, *(-value for value in E2M1_VALUES)], dtype=torch.float16, device=device)
    return torch.cartesian_prod(values, values).flip(1)


def e2m1(packed: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.embedding(packed.int(), e2m1_pairs(packed.device))


def float_scales(scales: torch.Tensor) -> torch.Tensor:
    return torch.exp2(scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()


def half_at(blocks: torch.Tensor, offset: int) -> torch.Tensor:
    return blocks[..., offset : offset + 2].contiguous().view(torch.float16).float()


def q8_0(blocks: torch.Tensor) -> Groups:
    return blocks[..., 2:].view(torch.int8), half_at(blocks, 0), None


def q4_0(blocks: torch.Tensor) -> Groups:
    scales = half_at(blocks, 0)
    return fields(blocks[..., 2:], 4, -2).flatten(-2), scales, -8 * scales


def mxfp4(blocks: torch.Tensor) -> Groups:
    return e2m1(blocks[..., 1:]).mT, float_scales(blocks[..., :1]).unsqueeze(-1), None


def k_groups(blocks: torch.Tensor, codes: torch.Tensor) -> Groups:
    """Q4_K and Q5_K pack eight scales and eight minimums of 6 bits into 12 bytes."""
    first, last = in_groups(blocks[..., 4:12], 4), fields(blocks[..., 12:16], 4, -2)
    scales, minimums = torch.cat([first & 63, last | (first >> 6 << 4)], -1).unbind(-2)
    return codes, (half_at(blocks, 0) * scales).unsqueeze(-1), (-half_at(blocks, 2) * minimums).unsqueeze(-1)


def k_nibbles(packed: torch.Tensor) -> torch.Tensor:
    return fields(in_groups(packed, 32), 4, -2).flatten(-3, -2)


def q4_k(blocks: torch.Tensor) -> Groups:
    return k_groups(blocks, k_nibbles(blocks[..., 16:]))


def q5_k(blocks: torch.Tensor) -> Groups:
    return k_groups(blocks, k_nibbles(blocks[..., 48:]).add_(fields(blocks[..., 16:48], 1, -2), alpha=16))


def q6_k(blocks: torch.Tensor) -> Groups:
    low = fields(in_groups(blocks[..., :128], 64), 4, -2).flatten(-3)
    high = fields(in_groups(blocks[..., 128:192], 32), 2, -2).flatten(-3)
    scales = (half_at(blocks, 208) * blocks[..., 192:208].view(torch.int8)).unsqueeze(-1)
    return in_groups(low.add_(high, alpha=16), 16), scales, -32 * scales


# Each has the bytes of a block.
BLOCK_FORMATS: dict[str, tuple[int, Callable[[torch.Tensor], Groups]]] = {
    "q8_0": (34, q8_0),
    "q4_0": (18, q4_0),
    "mxfp4": (17, mxfp4),
    "q4_k": (144, q4_k),
    "q5_k": (176, q5_k),
    "q6_k": (210, q6_k),
}


def planes(matrix: Matrix, scales: torch.Tensor) -> Groups:
    layout, codes = matrix.layout, matrix.codes
    scales, offsets = float_scales(scales), None
    if layout.format in ("mxfp4", "nvfp4"):
        codes = e2m1(codes).flatten(-2)
    elif layout.format in ("fp8", "mxfp8"):
        codes = codes.view(torch.float8_e4m3fn).half()
    elif layout.bits in (4, 8):
        codes = fields(codes, 4, -1).flatten(-2) if layout.bits == 4 else codes
        offsets = -scales * (2 ** (layout.bits - 1) if matrix.zero_points is None else matrix.zero_points)
    else:
        raise Error(f"integers of {layout.bits} bits have no path", kind="unsupported")
    codes = codes.view(len(codes), -1, layout.group_rows, layout.columns // layout.group_columns, layout.group_columns)
    return codes, scales[:, :, None, :, None], None if offsets is None else offsets[:, :, None, :, None]


def groups_of(matrix: Matrix) -> Groups:
    name = matrix.layout.format
    if matrix.scales is not None:
        return planes(matrix, matrix.scales)
    if name in FLOAT_TYPES:
        return matrix.codes, None, None
    if name in ("fp8", "int8"):
        return matrix.codes.half() if name == "fp8" else matrix.codes.view(torch.int8), None, None
    if name not in BLOCK_FORMATS:
        raise Error(f"{name} has no path", kind="unsupported")
    size, decoder = BLOCK_FORMATS[name]
    return decoder(in_groups(matrix.codes, size))


def decode_matrix(matrix: Matrix, dtype: torch.dtype) -> Matrix:
    codes, scales, offsets = groups_of(matrix)
    weights = torch.empty(codes.shape, dtype=dtype, device=codes.device)
    if scales is None:
        weights.copy_(codes)
    elif offsets is None:
        torch.mul(codes, scales, out=weights)
    else:
        torch.addcmul(offsets, codes, scales, out=weights)
    weights = weights.view(len(weights), matrix.layout.rows, matrix.layout.columns)
    if matrix.row_scales is not None:
        weights.mul_(matrix.row_scales.unsqueeze(-1))
    return Matrix(matrix.layout, weights, bias=matrix.bias)


def decode(bank: Bank, dtype: torch.dtype) -> Bank:
    return Bank(bank.layout, decode_matrix(bank.gate_up, dtype), decode_matrix(bank.down, dtype))
