"""Lays out an expert in the buffers from which the fork sends it to the GPUs, for a long prefill."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from .. import Error, Layer, MatrixCopy
from .._core import _setting

MATRICES: tuple[Literal["gate", "up", "down"], ...] = ("gate", "up", "down")


@dataclass(frozen=True)
class Encoding:
    """What the fork's buffers hold for a method."""

    bits: int
    scale_bytes: int = 0
    scale_type: Literal["f32", "bf16"] | None = None  # By default it is the checkpoint's.
    group_rows: int = 1
    group_columns: int | None = None  # By default a group is a whole row.
    stored_type: str | None = None  # The files must have it, where sizes cannot tell it from another.

    def sizes(self, rows: int, columns: int) -> tuple[int, int, int]:
        groups = math.ceil(rows / self.group_rows) * math.ceil(columns / (self.group_columns or columns))
        return rows * columns * self.bits // 8, groups * self.scale_bytes, 0


# The fork has no buffers for GPTQ_INT4 and LLAMAFILE, nor any that fit the scales that kt-kernel writes for NVFP4.
ENCODINGS = {
    "BF16": [Encoding(16, stored_type="BF16")],
    "FP8": [Encoding(8, 4, "f32", 128, 128)],
    "FP8_PERCHANNEL": [Encoding(8, 4, "f32", stored_type="F8_E4M3")],
    "MXFP8": [Encoding(8, 1, group_columns=32)],
    "MXFP4": [Encoding(4, 2, "bf16", group_columns=32)],
    "RAWINT4": [Encoding(4, 2, group_columns=columns, stored_type="BF16") for columns in (32, 64, 128)],
}


class ExpertWriter:
    """The fork passes bare addresses, so weights in another encoding than the method's would overrun its buffers."""

    def __init__(self, layer: Layer, method: str | None, stored_types: set[str]) -> None:
        if method is None or method not in ENCODINGS:
            raise Error(
                f"prefill on the GPU needs one of the methods {', '.join(ENCODINGS)}, not {method}: "
                "leave out --kt-gpu-prefill-token-threshold",
                kind="invalid_argument",
            )
        self._layer = layer
        self._scale_type = ENCODINGS[method][0].scale_type
        if not any(self._holds(encoding, stored_types) for encoding in ENCODINGS[method]):
            advice = (
                "name their own method" if _setting("HOSTMOE_QUANTIZE") in (None, "0") else "unset HOSTMOE_QUANTIZE"
            )
            raise Error(
                f"prefill on the GPU needs the experts in --kt-weight-path to be {method}, as --kt-method says: "
                f"{advice}, or leave out --kt-gpu-prefill-token-threshold",
                kind="invalid_argument",
            )

    def _holds(self, encoding: Encoding, stored_types: set[str]) -> bool:
        inner, hidden = self._layer.intermediate_size, self._layer.hidden_size
        found = [self._layer.copy_bytes(MatrixCopy(0, name, scale_type=encoding.scale_type)) for name in MATRICES]
        wanted = [encoding.sizes(inner, hidden), encoding.sizes(inner, hidden), encoding.sizes(hidden, inner)]
        return found == wanted and encoding.stored_type in {None, *stored_types}

    def copies(self, expert: int, addresses: Sequence[tuple[int, int, int, int]]) -> Iterator[MatrixCopy]:
        """Each GPU has four buffers: codes and scales for its share of gate followed by up, and for that of down."""
        shards, scale_type = len(addresses), self._scale_type
        codes, scales, _ = self._layer.copy_bytes(MatrixCopy(expert, "gate", shards=shards, scale_type=scale_type))
        for shard, (w13, w13_scales, w2, w2_scales) in enumerate(addresses):
            places = (w13, w13_scales), (w13 + codes, w13_scales + scales), (w2, w2_scales)
            for name, (codes_at, scales_at) in zip(MATRICES, places, strict=True):
                yield MatrixCopy(
                    expert,
                    name,
                    codes_at,
                    scales_at if scales else None,
                    shard=shard,
                    shards=shards,
                    scale_type=scale_type,
                )
