"""SGLang's Triton kernels for experts, on a bank of the GPU tier."""

import sys
from typing import Any

import torch
from sglang.srt.layers.moe.moe_runner import MoeRunnerConfig
from sglang.srt.layers.moe.topk import StandardTopKOutput

from .._gpu.frames import Bank, Layout
from .._gpu.kernels import Scheme, scheme_of, triton_group, triton_scales


def runner_config_of(layout: Layout) -> Any:
    """Without a count of experts, the kernels pass over the id -1.

    The output takes the input's place, because SGLang may allocate a new one in memory that all ranks must share.
    """
    activations: dict[str, dict[str, float | None]] = {
        "swiglu": {"swiglu_limit": layout.limit},
        "swiglu_capped": {"gemm1_clamp_limit": layout.limit},
        "swiglu_oai": {"gemm1_alpha": layout.alpha, "gemm1_clamp_limit": layout.limit},
    }
    return MoeRunnerConfig(inplace=True, gate_up_interleaved=False, **activations.get(layout.activation, {}))


class TritonKernel:
    schemes: tuple[Scheme, ...] = ("float", "fp8_blocks", "fp8_rows", "int4", "int8")

    def most_captured_slots(self, bank: Bank) -> int:
        return sys.maxsize

    def __call__(self, bank: Bank, states: torch.Tensor, frames: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        # If another version has moved it, the trial at the start fails, and the experts stay on the CPU.
        from sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe import fused_experts

        scheme, first, down = scheme_of(bank, states.dtype), bank.gate_up, bank.down
        (first_scales, first_zeros), (scales, zeros) = triton_scales(first, scheme), triton_scales(down, scheme)
        output: torch.Tensor = fused_experts(
            states.clone(),
            first.codes,
            down.codes,
            StandardTopKOutput(weights, frames.masked_fill(frames == bank.frames, -1), None),
            runner_config_of(bank.layout),
            b1=first.bias,
            b2=down.bias,
            use_fp8_w8a8=scheme in ("fp8_blocks", "fp8_rows"),
            use_int8_w8a16=scheme == "int8",
            use_int4_w4a16=scheme == "int4",
            per_channel_quant=scheme == "fp8_rows",
            w1_scale=first_scales,
            w2_scale=scales,
            w1_zp=first_zeros,
            w2_zp=zeros,
            block_shape=triton_group(bank, scheme),
        )
        return output
