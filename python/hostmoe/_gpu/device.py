"""All that the tier asks of CUDA through PyTorch."""

from typing import Any

import torch


class Gpu:
    def __init__(self, device: torch.device) -> None:
        self.device = device

    @property
    def index(self) -> int:
        return self.device.index

    def stream(self) -> Any:
        return torch.cuda.current_stream(self.device)

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def allocate(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.device)

    def pinned_like(self, tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)

    def download(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        copies = [self.pinned_like(tensor).copy_(tensor, non_blocking=True) for tensor in tensors]
        self.stream().synchronize()
        return copies

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        """From pageable memory, the copy could make the host wait for the stream."""
        return tensor.pin_memory().to(self.device, non_blocking=True)

    def free_bytes(self) -> int:
        self.free_unused()
        return int(torch.cuda.mem_get_info(self.device)[0])

    def peak_bytes(self) -> int:
        """How much more PyTorch has had allocated at once than it has now."""
        return torch.cuda.max_memory_allocated(self.device) - torch.cuda.memory_allocated(self.device)

    def free_unused(self) -> None:
        torch.cuda.empty_cache()


def gpu_of(device: torch.device) -> Gpu | None:
    if device.type != "cuda" or torch.version.hip:
        return None
    return Gpu(torch.device("cuda", torch.cuda.current_device()) if device.index is None else device)
