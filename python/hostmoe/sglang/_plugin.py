"""What upstream SGLang runs at the start of each of its processes, once HOSTMOE_SGLANG is set."""

import pkgutil
import sys
from collections.abc import Callable, Iterator
from typing import Any

TESTED_VERSION = "1.0.1"
FUSED_MOE = "sglang.srt.layers.moe.fused_moe_triton.layer"
OUTPUT_STREAMER = "sglang.srt.managers.scheduler_components.output_streamer.SchedulerOutputStreamer"
KV_CONFIGURATOR = "sglang.srt.mem_cache.kv_cache_configurator.KVCacheConfigurator"
LOADING = "sglang.srt.model_executor.model_runner_components.load_model_utils"


def source_of_layer(create_config: Callable[..., object], *arguments: Any, **keywords: Any) -> object:
    """FusedMoE passes what this returns to our method, unless it is None."""
    from sglang.srt.layers.moe.utils import is_draft_moe_model

    from ._loading import draft_source, main_source

    config = create_config(*arguments, **keywords)
    if config is None:
        return None
    return draft_source(config) if is_draft_moe_model() else main_source(config)


def only_gpu_experts(
    destinations: Callable[..., Iterator[int]], layer: Any, *arguments: Any, **keywords: Any
) -> Iterator[int]:
    """SGLang's loader passes over our experts only in a model that has a table of expert locations."""
    from ._method import KTEPWrapperMethod

    for expert in destinations(layer, *arguments, **keywords):
        if not isinstance(layer.quant_method, KTEPWrapperMethod) or expert < layer.quant_method.num_gpu_experts:
            yield expert


def load_only_gpu_part(
    load: Callable[..., None], layer: Any, param: Any, loaded_weight: Any, *arguments: Any, **keywords: Any
) -> None:
    """A tensor that comes without an expert's id, as in gpt-oss, is the stack of them all."""
    from ._method import KTEPWrapperMethod

    expert = arguments[2] if len(arguments) > 2 else keywords.get("expert_id")
    if expert is None and isinstance(layer.quant_method, KTEPWrapperMethod):
        loaded_weight = loaded_weight[: layer.quant_method.num_gpu_experts]
    load(layer, param, loaded_weight, *arguments, **keywords)


def refuse_lora_on_our_experts(self: object, base_layer: Any, *arguments: Any, **keywords: Any) -> None:
    from ._method import KTEPWrapperMethod

    if isinstance(base_layer.quant_method, KTEPWrapperMethod):
        raise ValueError(
            "hostmoe cannot apply LoRA to experts: leave gate_up_proj and down_proj out of --lora-target-modules, "
            "or merge the adapter into the checkpoint"
        )


def install_hooks() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    from .._runtimes import STEP_SECONDS
    from ._arguments import resolve
    from ._backend import check_streams
    from ._gpu import before_step, share_memory
    from ._loading import build_model, prepare_weights
    from ._method import KTEPWrapperMethod

    for target, hook, kind in (
        ("sglang.srt.arg_groups.pipeline.run_resolution_pipeline", resolve, HookType.AROUND),
        ("sglang.srt.model_loader.loader._initialize_model", build_model, HookType.AROUND),
        ("sglang.srt.model_loader.loader.DefaultModelLoader._prepare_weights", prepare_weights, HookType.AROUND),
        (f"{KV_CONFIGURATOR}._profile_available_bytes", share_memory, HookType.AROUND),
        ("sglang.srt.model_executor.model_runner.ModelRunner.forward", before_step, HookType.BEFORE),
        (f"{OUTPUT_STREAMER}.stream_output", check_streams, HookType.BEFORE),
        (f"{FUSED_MOE}.create_kt_config_from_server_args", source_of_layer, HookType.AROUND),
        (f"{FUSED_MOE}.FusedMoE._weight_loader_expert_ids", only_gpu_experts, HookType.AROUND),
        (f"{FUSED_MOE}.FusedMoE.weight_loader", load_only_gpu_part, HookType.AROUND),
        (f"{FUSED_MOE}.FusedMoE.weight_loader_fused", load_only_gpu_part, HookType.AROUND),
        ("sglang.srt.lora.layers.FusedMoEWithLoRA.__init__", refuse_lora_on_our_experts, HookType.BEFORE),
    ):
        pkgutil.resolve_name(target)  # The registry would only log that it is missing.
        HookRegistry.register(target, hook, kind)
    # The registry would replace the class in the models' modules too, and they must not recognize ours.
    pkgutil.resolve_name(f"{FUSED_MOE}.KTEPWrapperMethod")
    pkgutil.resolve_name(FUSED_MOE).KTEPWrapperMethod = KTEPWrapperMethod
    # The other ranks wait for so long while the first packs all experts.
    pkgutil.resolve_name(f"{LOADING}.UNBALANCED_MODEL_LOADING_TIMEOUT_S")
    pkgutil.resolve_name(LOADING).UNBALANCED_MODEL_LOADING_TIMEOUT_S = STEP_SECONDS


def register() -> None:
    try:
        install_hooks()
    except Exception as error:
        # SGLang would log an exception and go on, to serve with only some of the hooks.
        sys.exit(
            f"hostmoe cannot attach to this SGLang ({type(error).__name__}: {error}). "
            f"Install sglang=={TESTED_VERSION}, or run it without hostmoe"
        )
