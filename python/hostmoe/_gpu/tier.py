"""Computes a batch on both sides, and falls back on the CPU alone whenever the GPU's side fails."""

import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from .. import Error, Layer
from .._core import _GpuTier
from .._runtimes import log
from .device import Gpu
from .frames import Bank, Layout, bank_in
from .kernels import Kernel

ALIGNMENT = 256  # of the second half of the wave memory
CACHE_BANK = 2

Work = Callable[[], None]

# The adapter's own call of the layer, with the experts to skip and with what the GPU is to do meanwhile.
OnCpu = Callable[[torch.Tensor | None, Work], torch.Tensor]


class Counters(NamedTuple):
    slots: int
    cache_hits: int
    cache_uploads: int
    failed_uploads: int
    streamed_experts: int


class CachedExperts(NamedTuple):
    kernel: Kernel
    bank: Bank
    table: torch.Tensor
    mask: torch.Tensor


@dataclass
class TierLayer:
    number: int
    layer: Layer
    layout: Layout
    kernel: Kernel | None = None  # Without one, the layer stays on the CPU.
    waves: list[Bank] = field(default_factory=list)
    cached: CachedExperts | None = None
    ways: dict[tuple[int, bool], str] = field(default_factory=dict)


class Tier:
    def __init__(self, gpu: Gpu, layers: Sequence[tuple[Layer, Layout]], top_k: int, dtype: torch.dtype) -> None:
        self.gpu, self.top_k, self.dtype = gpu, top_k, dtype
        self.core = _GpuTier([layer for layer, _ in layers], top_k, gpu.index)
        self.layers = {layer: TierLayer(number, layer, layout) for number, (layer, layout) in enumerate(layers)}
        self.wave_memory: torch.Tensor | None = None
        self.cache_memory: torch.Tensor | None = None
        self.is_in_graphs = False
        self._lock = threading.RLock()
        self._stream = gpu.stream()
        self._has_failed = self._has_run_out = False
        self._last_number = -1
        self._warmed_up: set[tuple[Layout, int, int]] = set()

    def __del__(self) -> None:
        # The core's copies must end before PyTorch gets the memory back.
        vars(self).pop("core", None)

    @property
    def held_bytes(self) -> int:
        return sum(len(memory) for memory in (self.wave_memory, self.cache_memory) if memory is not None)

    def counters(self) -> Counters:
        with self._lock:
            return Counters(*self.core.counters())

    def _address(self, memory: torch.Tensor | None) -> tuple[int, int, Any]:
        return (0, 0, self._stream) if memory is None else (memory.data_ptr(), len(memory), self._stream)

    def hold_waves(self, size: int) -> None:
        memory = self.gpu.allocate(size) if size > 0 else None
        self.core.set_wave_memory(*self._address(memory))
        self.wave_memory, half = memory, size // 2 // ALIGNMENT * ALIGNMENT
        for each in self.layers.values():
            frames, each.ways, each.waves = self.core.wave_frames(each.number), {}, []
            if memory is not None and frames > 0:
                each.waves = [bank_in(memory[start:], each.layout, frames) for start in (0, half)]

    def hold_cache(self, size: int) -> None:
        memory = self.gpu.allocate(size) if size > 0 else None
        self.core.set_cache_memory(*self._address(memory))
        self.cache_memory = memory
        for each in self.layers.values():
            frames, bank, table, mask = self.core.cache_place(each.number)
            each.ways, each.cached, experts = {}, None, each.layer.expert_count
            if memory is not None and frames > 0 and each.kernel is not None:
                each.cached = CachedExperts(
                    each.kernel,
                    bank_in(memory[bank:], each.layout, frames),
                    memory[table : table + 4 * (experts + 1)].view(torch.int32),
                    memory[mask : mask + experts],
                )

    def release(self) -> bool:
        """Gives back the memory that no graph uses, and returns whether there was any."""
        with self._lock:
            before = self.held_bytes
            self._stream.synchronize()
            self.hold_waves(0)
            if not self.is_in_graphs:
                self.hold_cache(0)
            self.gpu.free_unused()
            return self.held_bytes < before

    def _follow_stream(self) -> None:
        """Whichever stream the caller has, its work comes after the switches and the kernels so far."""
        stream = self.gpu.stream()
        if stream != self._stream:
            stream.wait_stream(self._stream)
            self._stream = stream

    def _step(self) -> None:
        self._last_number = -1
        try:
            self.core.step(self._stream)
        except Error as error:
            self._note_failure(error)

    def before_replay(self) -> None:
        """A graph's replay runs none of our Python, so the adapter calls this between steps."""
        if self.is_in_graphs and not self._has_failed and not self.gpu.is_capturing():
            with self._lock:
                self._follow_stream()
                self._step()

    def _note_failure(self, error: Exception) -> None:
        if not isinstance(error, torch.OutOfMemoryError):
            self._has_failed = True
            log.warning("hostmoe gives the GPU no more work, since it has failed: %s", error)
        elif not self._has_run_out:
            self._has_run_out = True
            log.warning("hostmoe computes a batch on the CPU alone whenever the GPU has no memory for it")

    def way(self, served: TierLayer, tokens: int, is_captured: bool) -> str:
        if (tokens, is_captured) not in served.ways:
            way = self.core.way(served.number, tokens, is_captured)
            if is_captured and (cached := served.cached) is not None:
                way = way if tokens * self.top_k <= cached.kernel.host.most_captured_slots(cached.bank) else "cpu"
            served.ways[tokens, is_captured] = way
        return served.ways[tokens, is_captured]

    def forward(self, layer: Layer, inputs: Sequence[torch.Tensor], on_cpu: OnCpu, meanwhile: Work) -> torch.Tensor:
        """`meanwhile` runs once, after the last read of the inputs has been enqueued."""
        states, ids, weights = inputs
        served = self.layers.get(layer)
        fits = states.dtype == self.dtype and states.device == self.gpu.device and ids.shape[1] == self.top_k
        if served is None or not fits or self._has_failed:
            return on_cpu(None, meanwhile)
        with self._lock:
            is_captured = self.gpu.is_capturing()
            way = self.way(served, len(states), is_captured)
            if not is_captured and way != "cache" and self.way(served, len(states), True) == "cache":
                self._warm_up(served.cached, states, ids, weights)
            if not is_captured and way != "cpu":
                self._follow_stream()
                if served.number <= self._last_number:  # A new step has begun.
                    self._step()
                self._last_number = served.number
            if way == "cache" and served.cached is not None:
                self.is_in_graphs |= is_captured
                return self._with_cache(served.cached, states, ids, weights, on_cpu, meanwhile)
            failure = None
            if way == "waves":
                try:
                    output = self._with_waves(served, states, ids, weights)
                except Exception as error:
                    failure = error.with_traceback(None)  # That lets go of the failed call's tensors.
                else:
                    meanwhile()
                    return output
        output = on_cpu(None, meanwhile)
        if failure is not None:
            self._note_failure(failure)
        return output

    def _warm_up(self, cached: CachedExperts | None, *inputs: torch.Tensor) -> None:
        """This call may be the warm-up for a capture that will use the cache, and a capture can compile no kernel."""
        states, ids, weights = inputs
        if cached is None or (kind := (cached.bank.layout, cached.bank.frames, len(states))) in self._warmed_up:
            return
        self._warmed_up.add(kind)
        try:
            self._follow_stream()
            cached.kernel(cached.bank, states, cached.table[ids], weights.float())
        except Exception as error:
            self._note_failure(error)

    def _with_cache(
        self,
        cached: CachedExperts,
        states: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        on_cpu: OnCpu,
        meanwhile: Work,
    ) -> torch.Tensor:
        hits: list[torch.Tensor] = []

        def compute_hits() -> None:
            try:  # The table's last entry serves both of the ids that mark an unused slot.
                hits.append(cached.kernel(cached.bank, states, cached.table[ids], weights.float()))
            except Exception as error:
                self._note_failure(error)
            else:
                meanwhile()

        misses = on_cpu(cached.mask, compute_hits)
        return misses.add_(hits[0]) if hits else on_cpu(None, meanwhile)

    def _with_waves(
        self, served: TierLayer, states: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        total = torch.zeros_like(states, dtype=torch.float32)
        compute = functools.partial(self._compute_wave, served, states, weights.float().view(-1, 1), total)
        (host_ids,) = self.gpu.download(ids)
        host_states, host_weights, from_cpu = map(self.gpu.pinned_like, (states, weights, states))

        def fetch_inputs() -> None:
            host_states.copy_(states, non_blocking=True)
            host_weights.copy_(weights, non_blocking=True)
            self._stream.synchronize()

        on_host = host_states, host_ids, host_weights, from_cpu
        if self.core.run_waves(served.number, *on_host, self._stream, fetch_inputs, compute):
            total.add_(self.gpu.upload(from_cpu))
        return total.to(states.dtype)

    def _compute_wave(
        self,
        served: TierLayer,
        states: torch.Tensor,
        weights: torch.Tensor,
        total: torch.Tensor,
        bank_number: int,
        slot_bytes: bytearray,
        frame_bytes: bytearray,
    ) -> None:
        """Each route becomes a row of its own, so a wave costs nothing for the slots of the other waves."""
        kernel, cached = served.kernel, served.cached
        assert kernel is not None
        bank = cached.bank if cached is not None and bank_number == CACHE_BANK else served.waves[bank_number]
        routes = torch.frombuffer(slot_bytes + frame_bytes, dtype=torch.int32).view(2, -1)
        slots, frames = self.gpu.upload(routes)
        for part, first_frame, piece in kernel.pieces(bank, routes[1]):
            tokens = slots[piece] // self.top_k
            rows = kernel(part, states[tokens], (frames[piece] - first_frame)[:, None], weights[slots[piece]])
            total.index_add_(0, tokens, rows.float())
