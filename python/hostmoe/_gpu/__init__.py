"""Puts the GPU to work on experts that hostmoe holds, with a runtime's own kernels. It needs PyTorch.

The C++ GpuTier plans, uploads and switches. This package gives it PyTorch's memory, and calls the kernel that an
adapter brings. An adapter calls `start.start_tier` once, and then `Tier.forward` for each batch.
"""
