"""Starts the GPU tier in the memory that SGLang would otherwise give to its KV cache."""

import bisect
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.model_executor.pool_configurator import create_memory_pool_configurator
from sglang.srt.runtime_context import get_exec, get_parallel, get_schedule

from .._gpu import device
from .._gpu.start import Offer, scratch_bytes, start_tier
from .._gpu.tier import Tier
from .._runtimes import log
from ._gpu_kernel import TritonKernel
from ._method import KTEPWrapperMethod

STEP_BYTES = 1 << 20
running: list[Tier] = []


def context_bytes(configurator: Any, available: int) -> int:
    """What the KV cache needs for the tokens that the user has asked for, or else for one request of full length."""
    schedule = get_schedule()
    requests = schedule.max_running_requests if schedule._max_running_requests_explicitly_set else 1
    wanted = schedule.max_total_tokens or requests * (configurator.model_config.context_len + schedule.page_size)
    pools = create_memory_pool_configurator(configurator)

    def holds_them(size: int) -> bool:
        try:
            return bool(pools.calculate_pool_sizes(size, schedule.page_size).max_total_num_tokens >= wanted)
        except (ValueError, RuntimeError, AssertionError):  # SGLang refuses a size that holds nothing.
            return False

    return STEP_BYTES * bisect.bisect_left(range(0, available, STEP_BYTES), True, key=holds_them)


def bar_to_tier() -> str:
    if get_exec().moe.kt_max_deferred_experts_per_token:
        return "a deferred sum could not pass through it"
    if get_exec().deterministic.enable_deterministic_inference:
        return "with --enable-deterministic-inference, their place must not change"
    return ""


def start(configurator: Any, gpu: device.Gpu, spare: int) -> int:
    """Returns how much of the spare memory it takes."""
    found = (getattr(module, "quant_method", None) for module in configurator.model.modules())
    held = [(each, each.wrapper) for each in found if isinstance(each, KTEPWrapperMethod) and each.wrapper is not None]
    if not held:
        return 0
    if bar := bar_to_tier():
        log.info("hostmoe computes no experts on the GPU: %s", bar)
        return 0
    offer = Offer(
        gpu,
        [(wrapper.loaded_layer(), TritonKernel()) for _, wrapper in held],
        held[0][1].num_experts_per_tok,
        configurator.model_dtype,
        spare,
        uses_graphs=get_exec().graph.cuda_graph_config.decode.backend != "disabled",
    )
    if get_exec().features.enable_memory_saver:
        offer.cache_bar = "the memory saver would not free it, so only HOSTMOE_GPU_CACHE starts one"
    tier = start_tier(offer, log.info)
    if tier is None:
        return 0
    for method, _ in held:
        method.tier = tier
    running.append(tier)
    return tier.held_bytes + scratch_bytes(offer)


def least_of_all_ranks(size: int) -> int:
    least = torch.tensor(size, device="cpu")
    if get_parallel().launch_world_size > 1:
        torch.distributed.all_reduce(least, torch.distributed.ReduceOp.MIN, get_parallel().world_group.cpu_group)
    return int(least)


def share_memory(profile: Callable[..., int], configurator: Any, *arguments: Any, **keywords: Any) -> int:
    """Runs around SGLang's measuring of the memory for its KV cache, on every rank.

    All ranks must get the same size, which must also serve the pipeline stage that needs the most.
    """
    available = profile(configurator, *arguments, **keywords)
    gpu = device.gpu_of(torch.device(configurator.device))
    if gpu is None or configurator.is_draft_worker:
        return available
    spare = least_of_all_ranks(available - context_bytes(configurator, available))
    return least_of_all_ranks(available - start(configurator, gpu, spare))


def before_step(runner: Any, *arguments: Any, **keywords: Any) -> None:
    for tier in () if runner.is_draft_worker else running:
        tier.before_replay()
