"""What upstream SGLang runs at the start of each of its processes, once HOSTMOE_SGLANG is set."""

import pkgutil
import sys
from collections.abc import Callable, Iterator
from typing import Any

TESTED_VERSION = "1.0.1"
FUSED_MOE = "sglang.srt.layers.moe.fused_moe_triton.layer"


def config_unless_draft(create_config: Callable[..., object], *arguments: Any, **keywords: Any) -> object:
    """A draft numbers its layers anew, so it would get another layer's experts. It stays on the GPU."""
    from sglang.srt.layers.moe.utils import is_draft_moe_model

    return None if is_draft_moe_model() else create_config(*arguments, **keywords)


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

    from ._arguments import resolve
    from ._method import KTEPWrapperMethod

    for target, hook, kind in (
        ("sglang.srt.arg_groups.pipeline.run_resolution_pipeline", resolve, HookType.AROUND),
        (f"{FUSED_MOE}.create_kt_config_from_server_args", config_unless_draft, HookType.AROUND),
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


def register() -> None:
    try:
        install_hooks()
    except Exception as error:
        # SGLang would log an exception and go on, to serve with only some of the hooks.
        sys.exit(
            f"hostmoe cannot attach to this SGLang ({type(error).__name__}: {error}). "
            f"Install sglang=={TESTED_VERSION}, or run it without hostmoe"
        )
