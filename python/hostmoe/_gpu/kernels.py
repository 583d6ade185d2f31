"""What an adapter's kernel must do, and the two ways to call it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, Protocol

import torch

from .decode import decode, float_scales
from .frames import Bank, Matrix

# These bound the GPU's scratch memory, whatever the prompt's length.
MOST_ROUTES = 8192
MOST_DECODED_BYTES = 256 << 20

Scheme = Literal["float", "fp8_blocks", "fp8_rows", "int4", "int8"]


class HostKernel(Protocol):
    """A runtime's own code for a layer's experts."""

    schemes: tuple[Scheme, ...]

    def most_captured_slots(self, bank: Bank) -> int:
        """The largest batch that it can compute under capture."""

    def __call__(self, bank: Bank, states: torch.Tensor, frames: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """`frames` takes the place of the experts' ids, in int32. A slot with the bank's frame count adds nothing."""


def matrix_scheme(matrix: Matrix, dtype: torch.dtype) -> Scheme | None:
    layout, has_groups, has_row_scales = matrix.layout, matrix.scales is not None, matrix.row_scales is not None
    if matrix.codes.dtype == dtype:
        return None if has_row_scales else "float"
    if has_groups == has_row_scales:
        return None
    if layout.format == "fp8":
        return "fp8_blocks" if has_groups else "fp8_rows"
    if has_groups and layout.format == f"int{layout.bits}" and layout.bits in (4, 8) and matrix.bias is None:
        return "int4" if layout.bits == 4 else "int8"
    return None


def scheme_of(bank: Bank, dtype: torch.dtype) -> Scheme | None:
    """Which of the usual kernels could read the bank as it is. They take one scheme and one group for both matrices."""
    first, second = (
        (matrix_scheme(matrix, dtype), matrix.scales is not None and matrix.layout[4:6], matrix.zero_points is None)
        for matrix in (bank.gate_up, bank.down)
    )
    return first[0] if first == second else None


def triton_scales(matrix: Matrix, scheme: Scheme | None) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """The scales and zero points as the Triton kernels have them, which vLLM and SGLang share."""
    if matrix.row_scales is not None:
        return matrix.row_scales.unsqueeze(-1), None
    if matrix.scales is not None and scheme == "fp8_blocks":
        return float_scales(matrix.scales), None
    zeros = matrix.zero_points
    if zeros is not None and scheme == "int4":
        zeros = torch.add(zeros[:, 0::2], zeros[:, 1::2], alpha=16)
    return matrix.scales, zeros


def triton_group(bank: Bank, scheme: Scheme | None) -> list[int] | None:
    layout = bank.down.layout
    if scheme == "fp8_blocks":
        return [layout.group_rows, layout.group_columns]
    return [0, layout.group_columns] if scheme in ("int4", "int8") else None


@dataclass(frozen=True)
class Kernel:
    """A host's kernel on a bank as it is, or else on the floats that its frames are first decoded to."""

    host: HostKernel
    dtype: torch.dtype
    decodes: bool

    def most_frames(self, bank: Bank) -> int:
        if not self.decodes:
            return bank.frames
        return max(MOST_DECODED_BYTES // (bank.layout.weights * self.dtype.itemsize), 1)

    def most_cache_slots(self, bank: Bank) -> int:
        """To decode, each slot of such a batch may need a frame of floats."""
        return 2 * self.most_frames(bank) if self.decodes else MOST_ROUTES

    def __call__(self, bank: Bank, states: torch.Tensor, frames: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        if bank.layout.router_weight_on_input:  # Such a model has one slot for each token.
            states, weights = (states * weights).to(states.dtype), torch.ones_like(weights)
        if self.decodes and frames.numel() < bank.frames:
            # The host does not know which frames the batch uses, so each slot gets a copy of its own.
            own = torch.arange(frames.numel(), dtype=torch.int32, device=frames.device).view_as(frames)
            own = own.masked_fill(frames == bank.frames, frames.numel())
            bank, frames = bank.select(frames.flatten().clamp(max=bank.frames - 1)), own
        return self.host(decode(bank, self.dtype) if self.decodes else bank, states, frames, weights)

    def pieces(self, bank: Bank, frames: torch.Tensor) -> Iterator[tuple[Bank, int, slice]]:
        """Cuts routes with these ascending frames into calls. Each has a part of the bank, its start and routes."""
        step = self.most_frames(bank)
        firsts = range(0, bank.frames, step)
        edges = torch.searchsorted(frames, frames.new_tensor([*firsts, bank.frames])).tolist()
        for first, start, end in zip(firsts, edges, edges[1:], strict=False):
            for route in range(start, end, MOST_ROUTES):
                part = bank if step >= bank.frames else bank.select(slice(first, first + step))
                yield part, first, slice(route, min(route + MOST_ROUTES, end))
