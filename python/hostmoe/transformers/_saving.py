"""A model whose experts hostmoe holds must not be saved, since the file would lack them."""

from typing import Any, NoReturn

import torch

from .. import Error
from ._weights import weight_names


def refuse_to_save(*arguments: object, **keywords: object) -> NoReturn:
    raise Error("hostmoe holds this model's experts, so the saved model would lack them", kind="invalid_argument")


class HeldElsewhere(torch.Tensor):
    """Stands for experts in a state_dict, which accelerate and PEFT ask for. It stays itself, and cannot be written."""

    def _itself(self, *arguments: object, **keywords: object) -> "HeldElsewhere":
        return self

    to = cpu = clone = detach = contiguous = __deepcopy__ = _itself
    __reduce_ex__ = numpy = data_ptr = untyped_storage = refuse_to_save


def add_markers(module: Any, state: dict[str, Any], prefix: str, metadata: object) -> None:
    for name in weight_names(module):
        state[prefix + name] = getattr(module, name).as_subclass(HeldElsewhere)


def drop_markers(module: Any, state: dict[str, Any], prefix: str, *others: object) -> None:
    """A model can load its own state_dict. Real weights for its experts remain keys that it does not expect."""
    for name in weight_names(module):
        if isinstance(state.get(prefix + name), HeldElsewhere):
            del state[prefix + name]


def guard_against_saving(model: Any, experts_name: str) -> None:
    path = experts_name.split(".")
    for length in range(len(path)):
        if hasattr(parent := model.get_submodule(".".join(path[:length])), "save_pretrained"):
            parent.save_pretrained = refuse_to_save
    module = model.get_submodule(experts_name)
    module.register_state_dict_post_hook(add_markers)
    module.register_load_state_dict_pre_hook(drop_markers)
