"""Starts the GPU tier in the memory that vLLM would otherwise give to its KV cache."""

import logging
from contextlib import suppress
from typing import Any

from vllm import envs
from vllm.platforms import current_platform

from .._gpu import device
from .._gpu.start import CHUNK_TOKENS, Offer, scratch_bytes, start_tier, streams_prompts
from .._gpu.tier import Tier
from ._gpu_kernel import TritonKernel
from ._method import host_methods

# On a smaller GPU, the activations of a larger chunk could take what the KV cache needs.
SMALLEST_GPU_FOR_CHUNKS = 20 << 30

# vLLM pads the groups of layers of different kinds to one size, by at most so much.
GROUP_PADDING = 1.5

GRAPH_TOKENS = 256
GRAPH_BYTES = 2 << 30  # This is a generous guess, for graphs of up to so many tokens.
LEAST_MARGIN = 1 << 30

write = logging.getLogger("vllm.hostmoe").info


def may_stream() -> bool:
    return bool(current_platform.is_cuda() and streams_prompts() and not envs.VLLM_BATCH_INVARIANT)


def with_larger_chunks(default_tokens: dict[Any, int]) -> dict[Any, int]:
    with suppress(Exception):  # With Ray, the process that reads the arguments may have no GPU.
        if may_stream() and current_platform.get_device_total_memory() >= SMALLEST_GPU_FOR_CHUNKS:
            return {usage: max(tokens, CHUNK_TOKENS) for usage, tokens in default_tokens.items()}
    return default_tokens


def limit_graphs(arguments: Any) -> None:
    """A prompt that fits a graph cannot be streamed, and vLLM captures up to 8,192 tokens on some GPUs."""
    settings = *vars(arguments).items(), *vars(arguments.compilation_config).items()
    is_given = any(value for name, value in settings if "cudagraph_capture" in name)
    if may_stream() and not is_given:
        arguments.max_cudagraph_capture_size = GRAPH_TOKENS


def context_bytes(worker: Any) -> int:
    """What the KV cache needs at most for one request of the configured length."""
    config = worker.vllm_config
    describe = getattr(worker, "get_kv_cache_layer_configs", None) or worker.get_kv_cache_spec  # 0.36 and 0.32
    sizes: list[int] = [layer.max_memory_usage_bytes(config) for layer in describe().values()]
    if config.scheduler_config.disable_hybrid_kv_cache_manager:
        return len(sizes) * max(sizes, default=0)
    return sum(sizes) if len(set(sizes)) == 1 else int(GROUP_PADDING * sum(sizes))


def spare_bytes(worker: Any, gpu: device.Gpu, available: int, is_given: bool) -> int:
    """vLLM has not always set the activations and the graphs aside when it finds its `available` memory."""
    if is_given:
        return (gpu.free_bytes() - available - gpu.peak_bytes() - GRAPH_BYTES) // 2
    spare = available - context_bytes(worker)
    if getattr(worker.vllm_config.cache_config, "enable_extensible_kv_cache", False):
        # Such a cache gets its size after the captures, less a margin of its own.
        spare -= GRAPH_BYTES + max(LEAST_MARGIN, gpu.peak_bytes())
    return spare


def start(worker: Any, available: int) -> tuple[Tier | None, int]:
    """`available` is what vLLM has found for its KV cache. Returns the tier, and what is left of that."""
    config = worker.vllm_config
    methods = [each for each in host_methods(config) if each.host_layer is not None and not each.is_draft]
    gpu = device.gpu_of(worker.device) if methods else None
    if gpu is None:
        return None, available
    if envs.VLLM_BATCH_INVARIANT:
        write("hostmoe computes no experts on the GPU: with VLLM_BATCH_INVARIANT, their place must not change")
        return None, available
    is_given = bool(config.cache_config.kv_cache_memory_bytes or config.cache_config.num_gpu_blocks_override)
    offer = Offer(
        gpu,
        [(each.loaded_layer(), TritonKernel(each.moe)) for each in methods],
        methods[0].moe.experts_per_token,
        config.model_config.dtype,
        spare_bytes(worker, gpu, available, is_given),
        uses_graphs=not config.model_config.enforce_eager,
        captured_tokens=config.compilation_config.max_cudagraph_capture_size or 0,
    )
    if is_given or config.model_config.enable_sleep_mode:
        reason = "the KV cache's size is given" if is_given else "sleep would not free it"
        offer.cache_bar = f"{reason}, so only HOSTMOE_GPU_CACHE starts one"
    tier = start_tier(offer, write)
    if (tier is None or tier.wave_memory is None) and may_stream():
        write("With no experts streamed, HOSTMOE_GPU_PROMPTS=0 keeps vLLM's own sizes of chunks and graphs")
    for each in methods:
        each.tier = tier
    return tier, available if tier is None or is_given else available - tier.held_bytes - scratch_bytes(offer)
