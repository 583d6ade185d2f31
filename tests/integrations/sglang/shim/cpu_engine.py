"""A plug-in that fills two gaps in the plain PyTorch paths of SGLang's CPU engine. It touches nothing of hostmoe's."""

from sglang.srt.models.deepseek_common.attention_backend_handler import AttentionBackendRegistry, AttnForwardMethod
from sglang.srt.plugins.hook_registry import HookRegistry, HookType


def skipping_masked_ids(forward, layer, states, routing, config):
    """A GPU's experts skip the id -1. These cannot, nor take an id twice for a token, so they get a slot at a time."""
    slots = zip(routing.topk_ids.split(1, dim=1), routing.topk_weights.split(1, dim=1), strict=True)
    return sum(
        forward(layer, states, routing._replace(topk_ids=ids.clamp(min=0), topk_weights=weights * (ids >= 0)), config)
        for ids, weights in slots
    )


def register():
    target = "sglang.srt.layers.moe.fused_moe_native.moe_forward_native"
    HookRegistry.register(target, skipping_masked_ids, HookType.AROUND)
    # This attention reads keys only from the cache, which holds DeepSeek's in latent form.
    AttentionBackendRegistry.register("torch_native", lambda attention, batch: AttnForwardMethod.MLA)
