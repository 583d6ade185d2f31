"""Importing this registers `experts_implementation="hostmoe"` with transformers."""

from transformers.integrations.moe import ExpertsInterface

from ._gpu import make_room_on_demand
from ._hook import experts_forward
from ._loading import from_pretrained
from ._offload import offload
from ._steps import check_after_each_step

__all__ = ["from_pretrained", "offload"]

ExpertsInterface.register("hostmoe", experts_forward)
check_after_each_step()
make_room_on_demand()
