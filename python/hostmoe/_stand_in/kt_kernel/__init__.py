"""hostmoe under kt-kernel's name. Only hostmoe.sglang.stand_in() puts this folder on the path."""

from hostmoe.sglang import KTMoEWrapper, generate_gpu_experts_masks

__all__ = ["KTMoEWrapper", "generate_gpu_experts_masks"]
