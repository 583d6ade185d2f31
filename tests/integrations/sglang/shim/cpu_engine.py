"""A plug-in that fills two gaps in the plain PyTorch paths of SGLang's CPU engine.

It touches nothing of hostmoe's, unless STAND_IN_GPU asks for a stand-in for the GPU.
"""

import functools
import json
import os
import sys
from pathlib import Path

from sglang.srt.models.deepseek_common.attention_backend_handler import AttentionBackendRegistry, AttnForwardMethod
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

RUNNER = "sglang.srt.model_executor.model_runner.ModelRunner"


def skipping_masked_ids(forward, layer, states, routing, config):
    """A GPU's experts skip the id -1. These cannot, nor take an id twice for a token, so they get a slot at a time."""
    slots = zip(routing.topk_ids.split(1, dim=1), routing.topk_weights.split(1, dim=1), strict=True)
    return sum(
        forward(layer, states, routing._replace(topk_ids=ids.clamp(min=0), topk_weights=weights * (ids >= 0)), config)
        for ids, weights in slots
    )


def stand_in_for_a_gpu(mode, *arguments, **keywords):
    from stand_in_gpu import standing_in
    from triton_on_cpu import interpret_kernels

    interpret_kernels()
    stand_in_for_a_gpu.context = standing_in(mode)
    stand_in_for_a_gpu.tiers = stand_in_for_a_gpu.context.__enter__()


def report_work(*arguments, **keywords):
    from stand_in_gpu import work_of

    for tier in stand_in_for_a_gpu.tiers:
        Path(os.environ["STAND_IN_REPORT"]).write_text(json.dumps(work_of(tier)))


def register():
    target = "sglang.srt.layers.moe.fused_moe_native.moe_forward_native"
    HookRegistry.register(target, skipping_masked_ids, HookType.AROUND)
    if mode := os.environ.get("STAND_IN_GPU"):
        sys.path += [str(Path(__file__).parents[1]), str(Path(__file__).parents[3] / "python")]
        HookRegistry.register(f"{RUNNER}.load_model", functools.partial(stand_in_for_a_gpu, mode), HookType.BEFORE)
        HookRegistry.register(f"{RUNNER}.forward", report_work, HookType.AFTER)
    # This attention reads keys only from the cache, which holds DeepSeek's in latent form.
    AttentionBackendRegistry.register("torch_native", lambda attention, batch: AttnForwardMethod.MLA)
