"""The server arguments under which hostmoe would give wrong numbers, in upstream SGLang and in the fork."""

from collections.abc import Iterator
from typing import Any


def conflicts(settings: Any) -> Iterator[str]:
    """Some of these are also set by SGLang itself, for certain models. The fork lacks the newer ones."""
    for flag, size in (
        ("--ep-size", settings.ep_size),
        ("--moe-dp-size", settings.moe_dp_size),
        ("--dwdp-size", getattr(settings, "dwdp_size", 1)),
    ):
        if size > 1:
            yield f"{flag} {size} spreads the experts' work over ranks, but one rank has them all: use --tp-size alone"
    if settings.moe_a2a_backend not in (None, "none"):
        yield f"--moe-a2a-backend {settings.moe_a2a_backend} sends tokens to experts on other GPUs: use none"
    if settings.moe_runner_backend == "flashinfer_cutedsl" and settings.kt_num_gpu_experts:
        yield "--moe-runner-backend flashinfer_cutedsl needs all experts on the GPU: use flashinfer_cutlass"
    if settings.enable_eplb:
        yield "--enable-eplb moves experts after they are loaded: leave it out"
    if getattr(settings, "enforce_shared_experts_fusion", False):
        yield "--enforce-shared-experts-fusion counts the shared expert among the routed ones: leave it out"
    if settings.kt_max_deferred_experts_per_token and settings.pp_size > 1:
        yield "a deferred sum cannot pass to the next pipeline stage: leave out --kt-max-deferred-experts-per-token"
    if getattr(settings, "enable_paged_experts", False):
        yield "--enable-paged-experts is another way to keep experts in host memory: leave it out"
    if getattr(settings, "cuda_graph_persistence", None):
        yield "--cuda-graph-persistence stores graphs, and hostmoe's point into this process: leave it out"


def refuse(reasons: Iterator[str]) -> None:
    if message := "; ".join(reasons):
        raise ValueError(f"hostmoe cannot serve with these arguments: {message}")
