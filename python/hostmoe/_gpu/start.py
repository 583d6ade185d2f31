"""Shares out the GPU's spare memory, tries the runtime's kernel, and says what the GPU will do."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from .. import Error, Layer, MatrixCopy
from .._core import _setting
from .._runtimes import counted
from .device import Gpu
from .frames import Layout, layout_of
from .kernels import HostKernel, Kernel
from .tier import ALIGNMENT, Tier, TierLayer
from .trial import Trial

# Two such waves take about as long to copy as a long prompt's attention takes, during which they are sent ahead.
WAVE_BYTES = 256 << 20
SCRATCH_BYTES = 1 << 30
CHECKED_EXPERTS = 8
LONGEST_PROMPT = 1 << 16

# Each chunk of a prompt pays for a copy of all the streamed experts, so smaller default chunks are raised to this.
CHUNK_TOKENS = 8192


def streams_prompts() -> bool:
    return _setting("HOSTMOE_GPU_PROMPTS") != "0"


def given_cache_bytes() -> int | None:
    text = _setting("HOSTMOE_GPU_CACHE")
    return None if text is None else int(text)


@dataclass
class Offer:
    """What an adapter has for the tier. Each layer comes with the runtime's kernel for it."""

    gpu: Gpu
    layers: Sequence[tuple[Layer, HostKernel]]
    top_k: int
    dtype: torch.dtype
    spare_bytes: int  # The runtime needs none of these for its configured context.
    uses_graphs: bool
    captured_tokens: int = 0  # Prompts of up to so many replay a graph, which cannot stream.
    cache_bar: str = ""  # If this is set, it says why there is no cache unless the user gives its size.


def first_line(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:200]


def held_experts(layer: Layer, most: int) -> list[int]:
    """SGLang may keep the first experts for itself, so this goes down from the last."""
    found: list[int] = []
    for expert in reversed(range(layer.expert_count)):
        try:
            layer.write_experts([MatrixCopy(expert, "down")]).wait()
        except Error:
            continue
        found.append(expert)
        if len(found) == most:
            break
    return found


def try_layer(tier: Tier, served: TierLayer, host: HostKernel) -> tuple[Kernel, list[float]]:
    """Returns a kernel that agrees with the CPU, and the layer's GpuRates."""
    stream, bank = tier.gpu.stream(), served.waves[0]
    rates = tier.core.measure(served.number, stream)
    experts = held_experts(served.layer, min(bank.frames, CHECKED_EXPERTS))
    tier.core.upload(served.number, experts, stream)
    trial = Trial(tier.gpu, served.layer, bank, experts, tier.top_k, tier.dtype)
    kernel = trial.find_kernel(host)
    return kernel, [*rates[:4], *trial.time(kernel)]


def find_kernels(tier: Tier, hosts: dict[Layer, HostKernel], problems: dict[str, int]) -> None:
    """Layers that are alike share one trial."""
    results: dict[tuple[Layout, str], tuple[Kernel, list[float]] | str] = {}
    for served in tier.layers.values():
        kind = served.layout, served.layer.layout
        if kind not in results:
            try:
                results[kind] = try_layer(tier, served, hosts[served.layer])
            except Exception as error:
                results[kind] = first_line(error)
        result = results[kind]
        if isinstance(result, str):
            problems[result] = problems.get(result, 0) + 1
        else:
            served.kernel = Kernel(hosts[served.layer], tier.dtype, result[0].decodes)
            tier.core.set_rates(served.number, result[1], served.kernel.most_cache_slots(served.waves[0]))


def check_cache(tier: Tier) -> None:
    """A kernel may take another path for another number of frames, so the filled cache gets a trial too."""
    kinds = {(each.layout, each.cached.bank.frames): each for each in tier.layers.values() if each.cached is not None}
    for served in kinds.values():
        assert served.cached is not None
        kernel, bank, (table,) = served.cached.kernel, served.cached.bank, tier.gpu.download(served.cached.table)
        frames = min(bank.frames, CHECKED_EXPERTS)
        if not kernel.decodes:
            experts = table.argsort()[:frames].tolist()
            Trial(tier.gpu, served.layer, bank, experts, tier.top_k, tier.dtype).check(kernel)


def fewest_streamed_tokens(tier: Tier, captured_tokens: int) -> int | None:
    tokens = max(32, captured_tokens + 1)
    while tokens <= LONGEST_PROMPT:
        if any(tier.way(each, tokens, False) == "waves" for each in tier.layers.values()):
            return tokens
        tokens += tokens // 4
    return None


def start_prompts(tier: Tier, offer: Offer) -> str:
    tokens = fewest_streamed_tokens(tier, offer.captured_tokens) if streams_prompts() else None
    if tokens is not None:
        return f"streams experts to it for prompts of about {tokens} tokens or more"
    tier.hold_waves(0)
    return f"streams no experts ({'the CPU alone is as fast' if streams_prompts() else 'HOSTMOE_GPU_PROMPTS=0'})"


def start_cache(tier: Tier, offer: Offer, room: int) -> str:
    budget = given_cache_bytes()
    if budget == 0 or (budget is None and offer.cache_bar):
        return f"caches none ({offer.cache_bar if budget is None else 'HOSTMOE_GPU_CACHE=0'})"
    size = tier.core.plan_cache(max(room, 0) if budget is None else budget, offer.uses_graphs)
    if size == 0:
        would_pay = tier.core.plan_cache(1 << 62, offer.uses_graphs) > 0
        return f"caches none ({'too few would fit' if would_pay else 'the CPU alone decodes as fast'})"
    try:
        tier.hold_cache(size)
        check_cache(tier)
    except Exception as error:
        tier.hold_cache(0)
        return f"caches none ({first_line(error)})"
    frames = sum(each.cached.bank.frames for each in tier.layers.values() if each.cached is not None)
    experts = sum(layer.expert_count for layer, _ in offer.layers)
    return f"caches {frames} of {counted(experts, 'expert')} there, in {size / 2**30:.2f} GiB"


def build_tier(offer: Offer, problems: dict[str, int]) -> tuple[Tier, str]:
    layouts = []
    for layer, _ in offer.layers:
        try:
            layouts.append((layer, layout_of(layer)))
        except Error as error:
            problems[str(error)] = problems.get(str(error), 0) + 1
    if not layouts:
        raise Error(next(iter(problems)), kind="unsupported")
    spare = max(offer.spare_bytes, given_cache_bytes() or 0)
    largest_frame = max(layout.frame_bytes for _, layout in layouts)
    whole_layer = max(layer.expert_count * layout.frame_bytes for layer, layout in layouts)
    wave = max(min(WAVE_BYTES, whole_layer, spare // 8) // ALIGNMENT * ALIGNMENT, largest_frame)
    if 4 * wave > spare:
        raise Error("the context leaves it no memory", kind="out_of_memory")
    tier = Tier(offer.gpu, layouts, offer.top_k, offer.dtype)
    tier.hold_waves(2 * wave)
    find_kernels(tier, dict(offer.layers), problems)
    if all(each.kernel is None for each in tier.layers.values()):
        raise Error(next(iter(problems)), kind="unsupported")
    # An eighth stays with the runtime, so that a second request need not wait for the first.
    cache = start_cache(tier, offer, offer.spare_bytes * 7 // 8 - tier.held_bytes - scratch_bytes(offer))
    return tier, f"{start_prompts(tier, offer)}, and {cache}"


def scratch_bytes(offer: Offer) -> int:
    """What the kernels may allocate during a call, and what the runtime must therefore leave free."""
    return min(SCRATCH_BYTES, max(offer.spare_bytes, 0) // 4)


@torch.no_grad()
def start_tier(offer: Offer, write: Callable[[str], None]) -> Tier | None:
    """Whatever goes wrong leaves all experts on the CPU, and `write` gets a line that says why."""
    stay = "hostmoe computes no experts on the GPU: {}".format
    if not streams_prompts() and given_cache_bytes() == 0:
        write(stay("HOSTMOE_GPU_PROMPTS and HOSTMOE_GPU_CACHE are 0"))
        return None
    problems: dict[str, int] = {}
    try:
        built, plan = build_tier(offer, problems)
    except Exception as error:
        tier, line = None, stay(first_line(error))
    else:
        plan += "".join(f"; {counted(count, 'layer')} left on the CPU: {why}" for why, count in problems.items())
        tier = built if built.held_bytes > 0 else None
        line = stay(f"it {plan}") if tier is None else f"hostmoe also uses the GPU: it {plan}"
    write(line)
    offer.gpu.free_unused()
    return tier
