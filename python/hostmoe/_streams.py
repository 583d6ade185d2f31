"""Makes the output of a call on a CUDA stream that is not the current one."""

import sys
from typing import Any


def empty_like_on(stream: int, example: Any) -> Any:
    """PyTorch hands out memory that work on the current stream may still be using, so this stream must be current."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(example, torch.Tensor):
        raise ValueError("a call on a stream that is not the current one needs an output")
    device = example.device
    with torch.cuda.stream(torch.cuda.ExternalStream(stream, device) if stream else torch.cuda.default_stream(device)):
        return example.new_empty(example.shape)
