"""vLLM's Triton kernels for experts, on a bank of the GPU tier.

Its plain function `fused_experts` would be shorter to call, but it drops SwiGLU's limit.
"""

import sys
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import config
from vllm.model_executor.layers.fused_moe.activation import MoEActivation

from .._gpu.frames import Bank
from .._gpu.kernels import Scheme, scheme_of, triton_group, triton_scales


def quant_config_of(bank: Bank, scheme: Scheme | None, **activation: float | None) -> Any:
    (first_scales, first_zeros), (scales, zeros) = (triton_scales(each, scheme) for each in (bank.gate_up, bank.down))
    shared = {"w1_bias": bank.gate_up.bias, "w2_bias": bank.down.bias, **activation}
    group = triton_group(bank, scheme)
    if scheme in ("int4", "int8"):
        make = config.int4_w4a16_moe_quant_config if scheme == "int4" else config.int8_w8a16_moe_quant_config
        return make(first_scales, scales, first_zeros, zeros, block_shape=group, **shared)
    if scheme in ("fp8_blocks", "fp8_rows"):
        by_row = dict.fromkeys(("per_act_token_quant", "per_out_ch_quant"), scheme == "fp8_rows")
        return config.fp8_w8a8_moe_quant_config(first_scales, scales, block_shape=group, **by_row, **shared)
    return config.biased_moe_quant_config(**shared)


class TritonKernel:
    schemes: tuple[Scheme, ...] = ("float", "fp8_blocks", "fp8_rows", "int4", "int8")

    def __init__(self, moe: Any) -> None:
        self._moe, self._activation = moe, moe.activation
        self._parameters: dict[str, float | None] = {}
        if (
            moe.activation == MoEActivation.SWIGLUOAI
        ):  # That one has gate's and up's rows in turns, and a bank does not.
            self._activation = MoEActivation.SWIGLUOAI_UNINTERLEAVE
            self._parameters = {"gemm1_alpha": 1.702, "gemm1_beta": 1.0, "gemm1_clamp_limit": 7.0}

    def most_captured_slots(self, bank: Bank) -> int:
        return sys.maxsize

    def __call__(self, bank: Bank, states: torch.Tensor, frames: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        # If another version has moved these, the trial at the start fails, and the experts stay on the CPU.
        from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts, TritonWNA16Experts
        from vllm.model_executor.layers.fused_moe.utils import moe_kernel_quantize_input

        scheme, first, count = scheme_of(bank, states.dtype), bank.gate_up.codes, bank.frames
        quant = quant_config_of(bank, scheme, **self._parameters)
        experts = (TritonWNA16Experts if scheme in ("int4", "int8") else TritonExperts)(self._moe, quant)
        (tokens, hidden), top_k = states.shape, frames.shape[1]
        sizes = tokens, first.shape[1], hidden, top_k, count + 1, count, None, self._activation
        scratch, more_scratch, output = map(states.new_empty, experts.workspace_shapes(*sizes))
        inputs, input_scales = states, None
        if quant.quant_dtype is not None:
            rounding = quant.quant_dtype, quant.per_act_token_quant, quant.block_shape
            inputs, input_scales = moe_kernel_quantize_input(states, None, *rounding)
        # To vLLM, a miss is an expert that another rank has.
        frame_map = torch.arange(count, dtype=torch.int32, device=frames.device)
        experts.apply(
            output=output,
            hidden_states=inputs,
            w1=first,
            w2=bank.down.codes,
            topk_weights=weights,
            topk_ids=frames,
            activation=self._activation,
            global_num_experts=count + 1,
            expert_map=torch.nn.functional.pad(frame_map, (0, 1), value=-1),
            a1q_scale=input_scales,
            a2_scale=None,
            workspace13=scratch,
            workspace2=more_scratch,
            expert_tokens_meta=None,
            apply_router_weight_on_input=False,
        )
        return output
