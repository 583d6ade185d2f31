"""Makes vLLM's Triton kernels for experts run in the interpreter. Its CPU build defines them as plain Python."""

import functools
import importlib
from unittest import mock

import interpreted_triton
import torch
import triton
import vllm.triton_utils

MOE = "vllm.model_executor.layers.fused_moe"


def align(ids, block, experts, expert_map=None, ignore_invalid_experts=False, **options):
    absent = (expert_map < 0).nonzero().flatten().tolist() if ignore_invalid_experts else ()
    return interpreted_triton.aligned(ids, block, lambda expert: int(expert_map[expert]), absent)


def add_up(rows, output, ids=None, expert_map=None):
    output.copy_((rows if expert_map is None else rows.masked_fill((expert_map[ids] < 0)[..., None], 0)).sum(1))


def clamped(output, products, limit, alpha=1.0, beta=0.0):
    gate, up = products.chunk(2, -1)
    gate = gate.clamp(max=limit)
    output.copy_(gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + beta))


def quantize(states, scales, dtype, by_token, block=None, **options):
    return (states, scales) if dtype is None else interpreted_triton.rounded_to_fp8(states, block and block[1])


def activate_and_quantize(products, group_size, quant_dtype):
    gate, up = products.chunk(2, -1)
    return interpreted_triton.rounded_to_fp8(torch.nn.functional.silu(gate) * up, group_size)


@functools.cache
def interpret_kernels():
    kernels, experts, utilities = (
        importlib.import_module(f"{MOE}.{name}") for name in ("fused_moe", "experts.triton_moe", "utils")
    )
    with (
        mock.patch.multiple(vllm.triton_utils, triton=triton, tl=triton.language),
        mock.patch("vllm.utils.torch_utils.direct_register_custom_op"),
    ):
        importlib.reload(kernels)
        importlib.reload(experts)
    for module in (kernels, experts, utilities):
        vars(module).update(moe_align_block_size=align, moe_kernel_quantize_input=quantize)
    experts.try_get_optimal_moe_config = lambda first, *others, **named: (
        interpreted_triton.blocks_for(first[2]) | {"SPLIT_K": 1}
    )
    experts.is_deep_gemm_e8m0_used = lambda: False
    experts.swiglu_limit_func = clamped
    experts.ops = mock.Mock(moe_sum=add_up, silu_and_mul_per_block_quant=activate_and_quantize)
    torch.ops._C.silu_and_mul_with_clamp = clamped
