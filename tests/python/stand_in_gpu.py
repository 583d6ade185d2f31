"""Runs the GPU tier where PyTorch has no GPU.

The tier's copies, events and switches are real, on the simulated driver. The "device" memory is pinned, so the
runtime's own code computes from it on the CPU, after the stream has been waited for. Chosen rates steer the plan.
"""

import ctypes
import time
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from hostmoe._core import _GpuTier
from simulated_gpu import Stream, driver, made_by

from hostmoe._gpu import device, start, tier, trial

# Each has the CPU's and the link's part of GpuRates. The kernel takes no time.
RATES = {
    "streamed": (1, 1, 0, 1e-6),
    "split": (1, 0, 0, 1),
    "cached": (1, 0, 0, 1),
}
MODES = tuple(RATES)
WAVE_FRAMES = 2


class StandInGpu(device.Gpu):
    index = 0

    def __init__(self):
        super().__init__(torch.device("cpu"))
        self._stream, self.blocks = Stream(), []

    def stream(self):
        return self._stream

    def is_capturing(self):
        return self._stream.is_capturing()

    def allocate(self, size):
        self.blocks.append(made_by("cuMemHostAlloc", ctypes.c_size_t(size), 3))
        return torch.frombuffer((ctypes.c_byte * size).from_address(self.blocks[-1].value), dtype=torch.uint8)

    def pinned_like(self, tensor):
        return torch.empty(tensor.shape, dtype=tensor.dtype)

    def upload(self, tensor):
        self._stream.synchronize()
        return tensor.clone()

    def free_bytes(self):
        return 64 << 30

    def peak_bytes(self):
        return 2 << 30

    def free_unused(self):
        pass


class SteeredCore:
    """With a cache, it feigns a new demand before each step, so that an upload is under way during every one."""

    def __init__(self, mode, layers, top_k, index):
        self._core, self._mode, self._layers, self._top_k = _GpuTier(layers, top_k, index), mode, layers, top_k
        self.steps = self.switches = 0

    def __getattr__(self, name):
        return getattr(self._core, name)

    def measure(self, layer, stream):
        self._core.measure(layer, stream)
        return [*RATES[self._mode], 0, 0, 0]

    def plan_cache(self, budget, uses_graphs):
        """It has room for a quarter of the experts."""
        sizes = [layer.expert_count // 4 * start.layout_of(layer).frame_bytes + 2048 for layer in self._layers]
        return self._core.plan_cache(min(budget, sum(sizes)) if self._mode == "cached" else 0, uses_graphs)

    def step(self, stream):
        if any(self._core.cache_place(layer)[0] for layer in range(len(self._layers))):
            uploads = self._core.counters()[2]
            while self.steps > 0 and self._core.counters()[2:4] == [uploads, 0]:
                self._core.step(stream)
                stream.synchronize()
                time.sleep(0.001)
                self._feign_demand(self.steps + self._core.counters()[0] // 1000)
            self.steps += 1
            self.switches += self._core.counters()[2] > uploads
            self._feign_demand(self.steps)
        self._core.step(stream)
        stream.synchronize()

    def _feign_demand(self, turn):
        for layer in self._layers:
            ids = (torch.arange(self._top_k) + turn * self._top_k).remainder(layer.expert_count).repeat(100, 1)
            skipped = torch.ones(layer.expert_count, dtype=torch.bool)
            layer.forward(torch.zeros(100, layer.hidden_size), ids, torch.ones(ids.shape), skipped_experts=skipped)


def small_waves(hold_waves):
    def hold(self, size):
        frame = max(each.layout.frame_bytes for each in self.layers.values())
        hold_waves(self, min(size, 2 * WAVE_FRAMES * frame))

    return hold


@contextmanager
def standing_in(mode, gpu_class=StandInGpu):
    """Gives a list of the tiers that start meanwhile."""
    gpu, tiers, stock_init = gpu_class(), [], tier.Tier.__init__

    def init(self, *arguments):
        stock_init(self, *arguments)
        tiers.append(self)

    with ExitStack() as stack:
        for owner, name, value in (
            (device, "gpu_of", lambda place: gpu),
            (tier, "_GpuTier", lambda *arguments: SteeredCore(mode, *arguments)),
            (tier.Tier, "__init__", init),
            (tier.Tier, "hold_waves", small_waves(tier.Tier.hold_waves)),
            (trial.Trial, "time", lambda self, kernel: (0, 0, 0)),
        ):
            stack.enter_context(mock.patch.object(owner, name, value))
        yield tiers
    for each in tiers:
        each.is_in_graphs = False
        each.release()
    for block in gpu.blocks:
        driver("cuMemFreeHost", block)


def work_of(running):
    """What shows who has computed, as plain values."""
    layers = running.layers.values()
    return running.counters()._asdict() | {
        "steps": running.core.steps,
        "switches": running.core.switches,
        "decodes": sorted({each.kernel.decodes for each in layers}),
        "layers": len(layers),
        "experts": sum(each.layer.expert_count for each in layers),
    }


def assert_worked(mode, work, new_tokens):
    """For one batch of prompts, one of which is long enough to name most experts."""
    if mode == "streamed":
        assert work["streamed_experts"] > 0.7 * work["experts"]
    else:
        assert 0 < work["streamed_experts"] < 0.7 * work["experts"]
    if mode == "cached":
        assert work["steps"] >= new_tokens - 1
        assert work["switches"] == work["steps"] - 1
        assert 0 < work["cache_hits"] < work["slots"]
    assert work["failed_uploads"] == 0
