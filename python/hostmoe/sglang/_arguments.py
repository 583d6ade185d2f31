"""Sets the server arguments that hostmoe needs, and refuses those under which it would give wrong numbers."""

import logging
import os
from collections.abc import Callable, Iterator
from typing import Any

from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution

from ._weights import check_method

DEFAULT_METHOD = "AMXINT4"  # SGLang's, which hostmoe refuses


def conflicts(settings: Any) -> Iterator[str]:
    """Some of these are also set by SGLang itself, for certain models."""
    for flag, size in (
        ("--ep-size", settings.ep_size),
        ("--moe-dp-size", settings.moe_dp_size),
        ("--dwdp-size", settings.dwdp_size),
    ):
        if size > 1:
            yield f"{flag} {size} spreads the experts' work over ranks, but one rank has them all: use --tp-size alone"
    if settings.moe_a2a_backend not in (None, "none"):
        yield f"--moe-a2a-backend {settings.moe_a2a_backend} sends tokens to experts on other GPUs: use none"
    if settings.moe_runner_backend == "flashinfer_cutedsl" and settings.kt_num_gpu_experts:
        yield "--moe-runner-backend flashinfer_cutedsl needs all experts on the GPU: use flashinfer_cutlass"
    if settings.enable_eplb:
        yield "--enable-eplb moves experts after they are loaded: leave it out"
    if settings.enforce_shared_experts_fusion:
        yield "--enforce-shared-experts-fusion counts the shared expert among the routed ones: leave it out"
    if settings.kt_max_deferred_experts_per_token and settings.pp_size > 1:
        yield "a deferred sum cannot pass to the next pipeline stage: leave out --kt-max-deferred-experts-per-token"
    if settings.enable_paged_experts:
        yield "--enable-paged-experts is another way to keep experts in host memory: leave it out"


def conflicts_with_deferral(graphs: Any) -> Iterator[str]:
    for phase, whole_passes in (("prefill", ("disabled",)), ("decode", ("disabled", "full"))):
        if (backend := getattr(graphs, phase).backend) not in whole_passes:
            yield (
                f"a deferred sum cannot pass from one {backend} {phase} graph to the next: use "
                f"--cuda-graph-backend-{phase} {whole_passes[-1]}, or leave out --kt-max-deferred-experts-per-token"
            )


def refuse(reasons: Iterator[str]) -> None:
    if message := "; ".join(reasons):
        raise ValueError(f"hostmoe cannot serve with these arguments: {message}")


def resolve(resolve_as_usual: Callable[[Any], None], server_args: Any) -> None:
    """Runs around SGLang's own resolution of the arguments, once for a server."""
    settings, changes = resolving_view(server_args), []

    def change(name: str, value: object, description: str) -> None:
        declare_resolution(server_args, "hostmoe", **{name: value})
        changes.append(description)

    refuse(conflicts(settings))
    if settings.kt_method == DEFAULT_METHOD and DEFAULT_METHOD not in (server_args.launch_command or ""):
        change("kt_method", None, "--kt-method from the checkpoint")
    check_method(settings.kt_method)
    if settings.kt_num_gpu_experts is None:
        change("kt_num_gpu_experts", 0, "--kt-num-gpu-experts 0")
    if not settings.disable_shared_experts_fusion:
        change("disable_shared_experts_fusion", True, "--disable-shared-experts-fusion")
    defers = bool(settings.kt_max_deferred_experts_per_token)
    if defers and not settings.disable_prefill_cuda_graph:
        change("disable_prefill_cuda_graph", True, "--disable-prefill-cuda-graph")
    # Otherwise each scheduler, and so our workers, would get only the cores and memory of its GPU's node.
    if "SGLANG_AUTO_NUMA_BIND" not in os.environ:
        os.environ["SGLANG_AUTO_NUMA_BIND"] = "0"
        changes.append("SGLANG_AUTO_NUMA_BIND=0")

    resolve_as_usual(server_args)

    refuse(conflicts(settings))
    if defers:
        refuse(conflicts_with_deferral(settings.cuda_graph_config))
    if settings.kt_weight_path is None:  # Only now is the model's path final.
        change("kt_weight_path", settings.model_path, f"--kt-weight-path {settings.model_path}")
    logging.getLogger("hostmoe").warning(
        "hostmoe runs the routed experts, and has set: %s", ", ".join(changes) or "nothing"
    )
