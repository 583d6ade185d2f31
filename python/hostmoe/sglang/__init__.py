"""What SGLang imports from kt_kernel. `python -m hostmoe.sglang` launches its server with them."""

from ._stand_in import stand_in
from ._wrapper import KTMoEWrapper, generate_gpu_experts_masks

__all__ = ["KTMoEWrapper", "generate_gpu_experts_masks", "stand_in"]
