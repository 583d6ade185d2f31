"""Importing this registers `experts_implementation="hostmoe"` with transformers."""

from transformers.integrations.moe import ExpertsInterface

from ._hook import experts_forward
from ._offload import from_pretrained, offload

__all__ = ["from_pretrained", "offload"]

ExpertsInterface.register("hostmoe", experts_forward)
