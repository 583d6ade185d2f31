"""What the Triton kernels of vLLM and SGLang need around them to run in Triton's interpreter, on the CPU.

Their matrix products, their choice of paths and their Python are the runtimes' own. The functions here stand in for
the CUDA operators that sort the slots and round the activations.
"""

import torch

FP8 = torch.float8_e4m3fn


def blocks_for(hidden_size):
    """The interpreter's time goes by the number of blocks."""
    size = 512 if hidden_size > 256 else min(hidden_size, 128)
    return {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": size, "BLOCK_SIZE_K": size, "GROUP_SIZE_M": 1}


def aligned(ids, block, name_of, left_out=()):
    """Sorts the slots by their ids, and fills each id's last block with the number of slots."""
    slots, experts, flat = [], [], ids.flatten()
    for expert in set(flat.tolist()) - set(left_out):
        own = (flat == expert).nonzero().flatten().tolist()
        slots += own + [len(flat)] * (-len(own) % block)
        experts += [name_of(expert)] * -(-len(own) // block)
    lists = slots + [len(flat)] * block, [*experts, -1], [len(slots)]
    return tuple(torch.tensor(each, dtype=torch.int32) for each in lists)


def rounded_to_fp8(states, group):
    groups = states.float().unflatten(-1, (-1, group or states.shape[-1]))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10) / torch.finfo(FP8).max
    return (groups / scales).flatten(-2).to(FP8), scales.squeeze(-1)
