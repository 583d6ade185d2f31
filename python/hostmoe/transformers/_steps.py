"""Stops `generate` after a step whose experts have failed on a stream, before its NaN becomes a token.

Otherwise only the next call would raise, and neither the last step nor a graph's replay is followed by one.
"""

import functools
import weakref
from typing import Any

import torch
import transformers

from .. import Backend
from ._gpu import running_tiers

# The GPUs on whose streams each backend has had calls.
devices_of: weakref.WeakKeyDictionary[Backend, set[torch.device]] = weakref.WeakKeyDictionary()


def check_streams() -> None:
    for backend, devices in list(devices_of.items()):
        for device in devices:
            torch.cuda.current_stream(device).synchronize()
        backend.check_streams()


def check_after_each_step() -> None:
    """Each of transformers' ways of decoding calls this method after the model."""
    stock_update = transformers.GenerationMixin._update_model_kwargs_for_generation

    @functools.wraps(stock_update)
    def update(self: Any, *arguments: Any, **keywords: Any) -> Any:
        configs = (self.config, self.config.get_text_config()) if devices_of else ()
        if any(config._experts_implementation == "hostmoe" for config in configs):
            check_streams()
            for tier in running_tiers():
                tier.before_replay()
        return stock_update(self, *arguments, **keywords)

    transformers.GenerationMixin._update_model_kwargs_for_generation = update
