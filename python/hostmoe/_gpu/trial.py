"""Compares a runtime's kernel with the CPU on real experts, and times it, before any request depends on it."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from .. import Error, Layer
from .decode import decode_matrix
from .device import Gpu
from .frames import Bank
from .kernels import HostKernel, Kernel, scheme_of

TOKENS = 8
ROUNDS = 3
TIMED_ROUTES = 4096

# The CPU rounds a quantized layer's activations to 8 bits, which is 1 to 2% off. FP8 kernels round them to 4 bits of
# mantissa. A wrong layout or a missing clamp is off by half or more.
MOST_ERROR, MOST_FP8_ERROR = 0.05, 0.15
UNCLAMPED_SIZE = 5.0


@dataclass
class Trial:
    """The bank's first frames hold these experts of the layer."""

    gpu: Gpu
    layer: Layer
    bank: Bank
    experts: Sequence[int]
    top_k: int
    dtype: torch.dtype

    def error_of(self, kernel: Kernel, size: float, top_k: int, misses: bool) -> float:
        """The inputs are such that gate's and up's products have about this size."""
        random, cpu = torch.Generator().manual_seed(0), torch.device("cpu")
        row_norm = decode_matrix(self.bank.gate_up.select(slice(1)), torch.float32).codes.norm(dim=-1).mean()
        gain = size / max(self.gpu.download(row_norm)[0].item(), 1e-3)
        states = (torch.randn(TOKENS, self.layer.hidden_size, generator=random, device=cpu) * gain).to(self.dtype)
        weights = torch.rand(TOKENS, top_k, generator=random, dtype=torch.float32, device=cpu) / 2 + 0.5
        # A token's slots never share an expert, and some kernels count on that. Those left over are misses.
        choices = torch.rand(TOKENS, max(len(self.experts), top_k), generator=random, device=cpu).argsort()[:, :top_k]
        is_miss = choices >= len(self.experts)
        if misses:
            is_miss.view(-1)[::3] = True
        ids = torch.tensor(self.experts, device=cpu)[choices.masked_fill(is_miss, 0)].masked_fill(is_miss, -1)
        expected = self.layer.forward(states.float(), ids, weights)
        frames = choices.masked_fill(is_miss, self.bank.frames).int()
        (actual,) = self.gpu.download(kernel(self.bank, *map(self.gpu.upload, (states, frames, weights))))
        return float((actual.float() - expected).norm() / expected.norm().clamp(min=1e-30))

    def check(self, kernel: Kernel) -> None:
        is_fp8 = not kernel.decodes and self.bank.down.layout.format == "fp8"
        beyond_clamp = 1.5 * (self.bank.layout.limit or UNCLAMPED_SIZE)
        # A wave has one slot in each row. Misses come last, when stale rows would lie in the kernel's scratch memory.
        for size, top_k, misses in ((1, 1, False), (beyond_clamp, self.top_k, False), (1, self.top_k, True)):
            error = self.error_of(kernel, size, top_k, misses)
            if not error <= (MOST_FP8_ERROR if is_fp8 else MOST_ERROR):
                how = f"by {error:.0%}" if math.isfinite(error) else "by values that are not finite"
                raise Error(f"the runtime's kernel differs from the CPU {how}", kind="other")

    def find_kernel(self, host: HostKernel) -> Kernel:
        """Raises the last one's error if none is right."""
        scheme = scheme_of(self.bank, self.dtype)
        rounds_activations = scheme in ("fp8_blocks", "fp8_rows")
        if scheme in host.schemes and not (rounds_activations and "precise=1" in self.layer._options):
            kernel = Kernel(host, self.dtype, decodes=False)
            try:
                self.check(kernel)
                return kernel
            except Exception:  # Triton has no FP8 before Ada, for example.
                if scheme == "float":
                    raise
        kernel = Kernel(host, self.dtype, decodes=True)
        self.check(kernel)
        return kernel

    def seconds(self, kernel: Kernel, bank: Bank, routes: int) -> float:
        states = torch.ones(routes, self.layer.hidden_size, dtype=self.dtype, device=self.gpu.device)
        frames = torch.arange(routes, device=self.gpu.device).mul_(bank.frames).floor_divide_(routes).int()[:, None]
        weights = torch.ones(routes, 1, dtype=torch.float32, device=self.gpu.device)
        least = math.inf
        for _ in range(ROUNDS):  # The first may compile the kernel.
            self.gpu.stream().synchronize()
            start = time.perf_counter()
            kernel(bank, states, frames, weights)
            self.gpu.stream().synchronize()
            least = min(least, time.perf_counter() - start)
        return least

    def time(self, kernel: Kernel) -> tuple[float, float, float]:
        """Gives the kernel's seconds for each expert, for each route, and for a call, as GpuRates has them."""
        bank = self.bank.select(slice(kernel.most_frames(self.bank)))
        call, few, many = (self.seconds(kernel, bank, routes) for routes in (1, bank.frames, TIMED_ROUTES))
        # While the host is still launching, the GPU is already working. So an expert takes more than the difference.
        return max(few - call / 2, 0) / bank.frames, max(many - few, 0) / TIMED_ROUTES, call
