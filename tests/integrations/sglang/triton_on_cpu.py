"""Makes SGLang's Triton kernels for experts run in the interpreter."""

import inspect

import interpreted_triton
from sglang.kernels.ops.moe import fused_moe_triton_kernels as kernels
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe


def interpret_kernels():
    # SGLang registers this operator for CUDA alone.
    fused_moe.inplace_fused_experts = inspect.unwrap(fused_moe.inplace_fused_experts)
    fused_moe.moe_align_block_size = lambda ids, block, experts: interpreted_triton.aligned(ids, block, int)
    fused_moe.try_get_optimal_moe_config = lambda first, *others, **named: (
        interpreted_triton.blocks_for(first[2]),
        (None, None),
    )
    # With one slot for each token, the second product is the output. Only the branches for GPUs know that.
    add_up = fused_moe.moe_combine_topk
    fused_moe.moe_combine_topk = lambda **named: (
        add_up(**named) if named["_use_intermediate"] else named["out_hidden_states"]
    )
    kernels.per_token_group_quant_fp8 = interpreted_triton.rounded_to_fp8
    kernels.scaled_fp8_quant = lambda states, *others, **named: interpreted_triton.rounded_to_fp8(states, None)
    kernels.is_arch_support_pdl = lambda: False
