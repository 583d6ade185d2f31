"""Which layers the user has chosen, and which of vLLM's settings go with experts on the host."""

import os
import re
from typing import Any

from vllm.platforms import current_platform

from .. import Error
from .._core import _setting
from .._drafts import draft_place
from .._gguf import check_layers, check_other_weights, gguf_setting, open_gguf
from .._runtimes import STEP_SECONDS, check_settings, log
from ._loading import LOAD_FORMATS


def chosen_layers() -> set[int] | None:
    """The numbers in HOSTMOE_VLLM_LAYERS, or None for all layers."""
    text = _setting("HOSTMOE_VLLM_LAYERS")
    if text is None:
        return None
    chosen: set[int] = set()
    for part in text.split(","):
        match = re.fullmatch(r"(\d{1,4})(?:-(\d{1,4}))?", part.strip())
        numbers = range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
        if not numbers:
            raise Error(f"HOSTMOE_VLLM_LAYERS must be a list such as 0-19,24, not {text!r}", kind="invalid_argument")
        chosen.update(numbers)
    return chosen


def adjust_arguments(arguments: Any) -> None:
    """Changes vLLM's EngineArgs, in the process that launches the others."""
    # A process that is bound to its GPU's node hides the other nodes' cores and memory from the workers.
    if arguments.numa_bind or arguments.numa_bind_nodes or arguments.numa_bind_cpus:
        log.warning("--numa-bind confines hostmoe to the cores and memory of one NUMA node")
    else:
        arguments.numa_bind = False
    for limit in ("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", "VLLM_ENGINE_READY_TIMEOUT_S"):
        os.environ.setdefault(limit, str(STEP_SECONDS))
    check_settings()
    # This enters the key of vLLM's cache of compiled models, which would otherwise give us what stock has compiled.
    ours = {"hostmoe_layers": sorted(chosen_layers() or ()), "hostmoe_draft": draft_place()}
    arguments.additional_config = {**arguments.additional_config, **ours}


def refusal(what: str, advice: str) -> Error:
    return Error(f"hostmoe does not work with {what}: {advice}, or unset HOSTMOE_VLLM", kind="unsupported")


def check_model(config: Any) -> None:
    """These models handle the experts' tensors themselves, and would fail later with a message that names no cause."""
    model = config.model_config
    if model.architecture.startswith("InklingFor"):
        raise refusal("Inkling, whose loader writes the experts itself", "use hostmoe.transformers")
    if model.architecture == "GptOssForCausalLM" and model.quantization == "quark":
        raise refusal("Quark's gpt-oss, whose loader writes the experts itself", "serve the original checkpoint")
    is_alone = current_platform.is_cuda() and config.parallel_config.tensor_parallel_size == 1
    if model.architecture == "FlintForCausalLM" and is_alone and current_platform.is_device_capability_family(100):
        raise refusal("Flint on one SM100 GPU, where its own kernels read the experts", "use --tensor-parallel-size 2")


def check_gguf(config: Any) -> None:
    if (path := gguf_setting()) is None:
        return
    model = config.model_config
    check_other_weights(model.hf_config)
    if config.parallel_config.node_rank == 0:  # Only the first rank reads the file.
        layers = model.get_total_num_hidden_layers()
        check_layers(open_gguf(path), range(layers), layers, model.hf_text_config)


def check_config(config: Any) -> None:
    check_model(config)
    check_gguf(config)
    parallel, kernels, load_format = config.parallel_config, config.kernel_config, config.load_config.load_format
    use_tensors = "use --tensor-parallel-size for several GPUs"
    if not (current_platform.is_cuda() or current_platform.is_cpu()):
        raise refusal(f"the platform {current_platform.device_name}", "use an NVIDIA GPU")
    if parallel.enable_expert_parallel:
        raise refusal("expert parallelism", "leave out --enable-expert-parallel")
    if parallel.data_parallel_size > 1:
        raise refusal("data parallelism", use_tensors)
    if parallel.pipeline_parallel_size > 1:
        raise refusal("pipeline parallelism", use_tensors)
    if parallel.prefill_context_parallel_size > 1:
        raise refusal("context parallelism in prefill", use_tensors)
    if parallel.use_ubatching:
        raise refusal("overlapping micro-batches", "leave out --enable-dbo and --ubatch-size")
    if getattr(kernels, "monokernel", False):
        raise refusal("--monokernel, which reads the experts on the GPU", "leave it out")
    if "mega_moe" in kernels.moe_backend:
        raise refusal(f"--moe-backend {kernels.moe_backend}, which holds the experts itself", "leave it out")
    if config.weight_transfer_config is not None:
        raise refusal("weights that change while serving", "leave out --weight-transfer-config")
    if load_format not in LOAD_FORMATS:
        raise refusal(f"--load-format {load_format}", "serve a model's safetensors from a folder or the hub")
    layers, chosen = config.model_config.get_total_num_hidden_layers(), chosen_layers()
    if chosen is not None and max(chosen) >= layers:
        raise Error(
            f"HOSTMOE_VLLM_LAYERS names layer {max(chosen)}, but the model's are 0 to {layers - 1}",
            kind="invalid_argument",
        )
