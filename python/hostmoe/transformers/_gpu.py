"""Gives the GPU a share of an offloaded model's experts, through transformers' own functions for them."""

import functools
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from transformers.integrations.moe import batched_mm_experts_forward, grouped_mm_experts_forward

from .. import Layer
from .._gpu import device
from .._gpu.frames import Bank
from .._gpu.kernels import Scheme
from .._gpu.start import Offer, start_tier
from .._gpu.tier import Tier
from .._runtimes import log

# batched_mm launches few kernels and never waits for the GPU, but it copies an expert for each slot.
MOST_BATCHED_BYTES = 512 << 20

# transformers has no configured context, so the cache of keys and values is given room for at most so many tokens.
CONTEXT_TOKENS = 32768


class ModuleKernel:
    schemes: tuple[Scheme, ...] = ("float",)

    def __init__(self, module: Any) -> None:
        self._module = weakref.proxy(module)

    def most_captured_slots(self, bank: Bank) -> int:
        return MOST_BATCHED_BYTES // (2 * bank.layout.weights)

    def _apply_gate(self, products: torch.Tensor) -> Any:
        if not self._module.is_concatenated:
            products = torch.stack(products.chunk(2, -1), -1).flatten(-2)
        return self._module._apply_gate(products)

    def __call__(self, bank: Bank, states: torch.Tensor, frames: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        first, down = bank.gate_up, bank.down
        stand_in = SimpleNamespace(
            **dict.fromkeys(("gate_up_proj", "up_proj"), first.codes),
            **dict.fromkeys(("gate_up_proj_bias", "up_proj_bias"), first.bias),
            down_proj=down.codes,
            down_proj_bias=down.bias,
            num_experts=bank.frames,
            has_bias=down.bias is not None,
            has_gate=self._module.has_gate,
            act_fn=getattr(self._module, "act_fn", None),
            _apply_gate=self._apply_gate,
            **dict.fromkeys(("is_transposed", "has_post_expert_norm", "_is_expert_parallel"), False),
        )
        is_few = frames.numel() <= min(self.most_captured_slots(bank), 4 * bank.frames)
        is_captured = states.is_cuda and torch.cuda.is_current_stream_capturing()
        forward: Any = batched_mm_experts_forward if is_few or is_captured else grouped_mm_experts_forward
        # Versions differ in how they pass over a slot. So each slot is a row, and the rows of misses are cleared here.
        (tokens, top_k), slots = frames.shape, frames.reshape(-1, 1)
        inputs = states if top_k == 1 else states.repeat_interleave(top_k, 0)
        rows: torch.Tensor = forward(stand_in, inputs, slots.clamp(max=bank.frames - 1).long(), weights.reshape(-1, 1))
        rows = rows.masked_fill_(slots == bank.frames, 0)
        return rows if top_k == 1 else rows.view(tokens, top_k, -1).sum(1)


def context_bytes(config: Any, dtype: torch.dtype) -> int:
    text = config.get_text_config()
    heads = getattr(text, "num_attention_heads", 1)
    head = getattr(text, "qk_head_dim", None) or getattr(text, "head_dim", None) or text.hidden_size // heads
    tokens = min(getattr(text, "max_position_embeddings", None) or CONTEXT_TOKENS, CONTEXT_TOKENS)
    key_heads = getattr(text, "num_key_value_heads", None) or heads
    return int(2 * text.num_hidden_layers * key_heads * head * tokens * dtype.itemsize)


class ModelTiers:
    """A model's tier on each of its GPUs. Each starts at the first call there, since a model moves after its load."""

    alive: weakref.WeakSet["ModelTiers"] = weakref.WeakSet()

    def __init__(self, config: Any) -> None:
        self._config = config
        self._layers: list[tuple[Layer, ModuleKernel, weakref.ref[torch.nn.Module]]] = []
        self.by_device: dict[torch.device, Tier | None] = {}
        self.alive.add(self)

    def add(self, layer: Layer, module: Any, block: torch.nn.Module) -> None:
        self._layers.append((layer, ModuleKernel(module), weakref.ref(block)))

    def _layers_on(self, place: torch.device) -> list[tuple[Layer, ModuleKernel]]:
        """The router, which is in the same block, shows where a layer's input will be."""
        blocks = ((layer, kernel, block()) for layer, kernel, block in self._layers)
        return [
            (layer, kernel)
            for layer, kernel, block in blocks
            if block is not None and any(each.device == place for each in block.parameters())
        ]

    def start(self, states: torch.Tensor, top_k: int) -> None:
        """It must not run within a compiled model, whose graphs would own the memory."""
        if states.device in self.by_device:
            return
        gpu = device.gpu_of(states.device)
        if gpu is not None and gpu.is_capturing():
            return
        for place in [place for place in self.by_device if not self._layers_on(place)]:
            if (left := self.by_device[place]) is None or not left.is_in_graphs:
                del self.by_device[place]
        self.by_device[states.device] = None
        layers = self._layers_on(states.device)
        if gpu is None or not layers or torch.are_deterministic_algorithms_enabled():
            return
        # The program may want the GPU for more than this model, so half of what is spare stays free.
        free = gpu.free_bytes()
        spare = max((free - context_bytes(self._config, states.dtype)) // 2, free // 8)
        with torch.autocast(states.device.type, enabled=False):
            offer = Offer(gpu, layers, top_k, states.dtype, spare, uses_graphs=False)
            self.by_device[states.device] = start_tier(offer, log.warning)


def running_tiers() -> list[Tier]:
    return [tier for tiers in ModelTiers.alive for tier in tiers.by_device.values() if tier is not None]


def make_room_on_demand() -> None:
    """If `generate` runs out of GPU memory, the tiers give theirs back, and it starts again."""
    stock_generate: Callable[..., Any] = transformers.GenerationMixin.generate

    @functools.wraps(stock_generate)
    def generate(self: Any, *arguments: Any, **keywords: Any) -> Any:
        try:
            return stock_generate(self, *arguments, **keywords)
        except torch.OutOfMemoryError:
            if not any([tier.release() for tier in running_tiers()]):  # noqa: C419 (each must be released)
                raise
            log.warning("hostmoe has given its GPU memory back, since the model needs it")
            # The first attempt has already changed these.
            if any(keywords.get(name) is not None for name in ("streamer", "past_key_values")):
                raise
        return stock_generate(self, *arguments, **keywords)

    transformers.GenerationMixin.generate = generate
