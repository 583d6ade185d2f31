"""A model's experts module in transformers. A configuration is "offloaded" or an experts_implementation."""

import functools
from importlib import import_module
from typing import Any

from .entries import Side
from .problem import StoredProblem
from .torch_host import TorchHost, torch


class Engine(TorchHost):
    ids_type, weights_type = torch.int64, torch.bfloat16

    def __init__(self, side: Side) -> None:
        import_module("transformers.models.qwen3_moe.modeling_qwen3_moe")  # The load would otherwise do this.
        stock = import_module("transformers").AutoModelForCausalLM.from_pretrained
        self.from_pretrained = functools.partial(stock, experts_implementation=side.configuration)
        if side.is_ours:
            ours = import_module("hostmoe.transformers").from_pretrained
            self.from_pretrained = ours if side.configuration == "offloaded" else self.from_pretrained

    def load(self, problem: StoredProblem, threads: int) -> None:
        self.model = self.from_pretrained(problem.folder)
        self.module = self.model.model.layers[0].mlp.experts

    def experts(self, states: Any, ids: Any, weights: Any) -> Any:
        return self.module(states, ids, weights)
