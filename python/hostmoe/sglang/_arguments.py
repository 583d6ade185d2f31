"""Sets the server arguments that hostmoe needs, and refuses those under which it would give wrong numbers."""

import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.environ import envs

from .._gguf import gguf_setting, open_gguf
from .._gpu.start import CHUNK_TOKENS, streams_prompts
from .._runtimes import STEP_SECONDS, check_settings, log
from ._conflicts import conflicts, refuse
from ._weights import check_method

DEFAULT_METHOD = "AMXINT4"  # SGLang's, which hostmoe refuses
DEFAULT_WATCHDOG = 300
GRAPH_REQUESTS = 16
MOST_GRAPHS = 64


def conflicts_with_deferral(graphs: Any) -> Iterator[str]:
    for phase, whole_passes in (("prefill", ("disabled",)), ("decode", ("disabled", "full"))):
        if (backend := getattr(graphs, phase).backend) not in whole_passes:
            yield (
                f"a deferred sum cannot pass from one {backend} {phase} graph to the next: use "
                f"--cuda-graph-backend-{phase} {whole_passes[-1]}, or leave out --kt-max-deferred-experts-per-token"
            )


class Changes:
    """Sets arguments and variables, and remembers which, for the log."""

    def __init__(self, server_args: Any) -> None:
        self.server_args, self.settings = server_args, resolving_view(server_args)
        self.made: list[str] = []

    def set(self, name: str, value: object, description: str = "") -> None:
        declare_resolution(self.server_args, "hostmoe", **{name: value})
        flag = "--" + name.replace("_", "-")
        self.made.append(description or (flag if value is True else f"{flag} {value}"))

    def set_variable(self, name: str, value: object) -> None:
        os.environ[name] = str(value)
        self.made.append(f"{name}={value}")

    def set_variable_unless_given(self, name: str, value: object) -> None:
        if name not in os.environ:
            self.set_variable(name, value)

    def is_on_command_line(self, word: str) -> bool:
        return word in (self.server_args.launch_command or "")


def choose_graphs(changes: Changes) -> None:
    """The CPU's experts compute each graph's warm-up, and each row that pads a batch to a graph's size.

    So only small decoding batches get graphs, one for each size. With more tokens, the CPU's time hides the launches.
    """
    settings = changes.settings
    if not settings.disable_prefill_cuda_graph and settings.cuda_graph_backend_prefill is None:
        changes.set("disable_prefill_cuda_graph", True)
    if settings.cuda_graph_bs_decode is not None or settings.cuda_graph_config is not None:
        return
    if settings.cuda_graph_max_bs_decode is None:
        changes.set("cuda_graph_max_bs_decode", GRAPH_REQUESTS)
    largest = settings.cuda_graph_max_bs_decode
    # Padding stays allowed, because some layouts of ranks have graphs only for multiples of their number, and ragged
    # verification fails without it. Compiling so many sizes would take too long.
    if 0 < largest <= MOST_GRAPHS and not settings.enable_torch_compile:
        changes.set("cuda_graph_bs_decode", list(range(1, largest + 1)), f"--cuda-graph-bs-decode 1 to {largest}")


def allow_long_steps(changes: Changes) -> None:
    if changes.settings.watchdog_timeout == DEFAULT_WATCHDOG and not changes.is_on_command_line("--watchdog"):
        changes.set("watchdog_timeout", STEP_SECONDS)
    # A token for /health would have to wait for the step, which is longer than a probe waits.
    changes.set_variable_unless_given("SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION", 0)
    changes.set_variable_unless_given("SGLANG_HEALTH_CHECK_TIMEOUT", STEP_SECONDS)
    if (server := sys.modules.get("sglang.srt.entrypoints.http_server")) is not None:  # It has read the variable.
        vars(server)["HEALTH_CHECK_TIMEOUT"] = int(os.environ["SGLANG_HEALTH_CHECK_TIMEOUT"])


def choose_gguf(changes: Changes) -> None:
    settings, path = changes.settings, gguf_setting()
    if path is None:
        return
    file = str(open_gguf(path).files[0]) if settings.node_rank == 0 else path  # A further host may have no workers.
    if settings.kt_weight_path not in (None, path, file):
        raise ValueError(f"HOSTMOE_GGUF names {path}, but --kt-weight-path {settings.kt_weight_path}: leave one out")
    changes.set("kt_weight_path", file)
    if settings.kt_method != "LLAMAFILE":
        changes.set("kt_method", "LLAMAFILE")


def enlarge_chunks(changes: Changes) -> None:
    """This follows SGLang's resolution, which would otherwise set 1.5 MB of the GPU aside for each further token."""
    settings = changes.settings
    if settings.device != "cuda" or not streams_prompts() or settings.cuda_graph_config.prefill.backend != "disabled":
        return
    if settings.kt_max_deferred_experts_per_token or settings.enable_deterministic_inference:
        return
    if 0 < (settings.chunked_prefill_size or 0) < CHUNK_TOKENS:
        changes.set("chunked_prefill_size", min(2 * settings.chunked_prefill_size, CHUNK_TOKENS))


def resolve(resolve_as_usual: Callable[[Any], None], server_args: Any) -> None:
    """Runs around SGLang's own resolution of the arguments, once for a server."""
    changes = Changes(server_args)
    settings = changes.settings

    refuse(conflicts(settings))
    check_settings()
    if settings.kt_method == DEFAULT_METHOD and not changes.is_on_command_line(DEFAULT_METHOD):
        changes.set("kt_method", None, "--kt-method from the checkpoint")
    check_method(settings.kt_method)
    choose_gguf(changes)
    if settings.kt_num_gpu_experts is None:
        changes.set("kt_num_gpu_experts", 0)
    if not settings.disable_shared_experts_fusion:
        changes.set("disable_shared_experts_fusion", True)
    choose_graphs(changes)
    allow_long_steps(changes)
    # Otherwise each scheduler, and so our workers, would get only the cores and memory of its GPU's node.
    changes.set_variable_unless_given("SGLANG_AUTO_NUMA_BIND", 0)

    chunk_is_given = settings.chunked_prefill_size is not None

    resolve_as_usual(server_args)

    if not chunk_is_given:
        enlarge_chunks(changes)
    refuse(conflicts(settings))
    if settings.kt_max_deferred_experts_per_token:
        refuse(conflicts_with_deferral(settings.cuda_graph_config))
    # It would run one graph in the place of another that differs only in our nodes. Some models turn it on themselves.
    if envs.SGLANG_ENABLE_CUDA_GRAPH_DEDUP.get():
        changes.set_variable("SGLANG_ENABLE_CUDA_GRAPH_DEDUP", 0)
    if settings.kt_weight_path is None:  # Only now is the model's path final.
        changes.set("kt_weight_path", settings.model_path)
    log.warning("hostmoe runs the routed experts, and has set: %s", ", ".join(changes.made) or "nothing")
