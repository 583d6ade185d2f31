"""A model's RoutedExperts in vLLM on the CPU, built by vLLM's loader and called as its runner does after the router."""

import contextlib
import os
from pkgutil import resolve_name
from typing import Any

from ..compare.engine import CannotRun
from .entries import Side
from .problem import StoredProblem
from .torch_host import TorchHost


class Engine(TorchHost):
    def __init__(self, side: Side) -> None:
        self.is_ours, self.contexts = side.is_ours, contextlib.ExitStack()
        os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
        os.environ["HOSTMOE_VLLM"] = str(int(side.is_ours))
        self.arguments = resolve_name("vllm.engine.arg_utils:EngineArgs")
        resolve_name("vllm.plugins:load_general_plugins")()
        # Otherwise the load would import these, and start a process to look at the model's class.
        self.get_model = resolve_name("vllm.model_executor.model_loader:get_model")
        model = resolve_name("vllm.model_executor.models.qwen3_moe:Qwen3MoeForCausalLM")
        resolve_name("vllm:ModelRegistry").register_model(model.__name__, model)

    def load(self, problem: StoredProblem, threads: int) -> None:
        config = self.arguments(
            str(problem.folder), skip_tokenizer_init=True, enforce_eager=True
        ).create_engine_config()
        self.contexts.enter_context(resolve_name("vllm.config:set_current_vllm_config")(config))
        store = (problem.folder / f"store-{os.getpid()}").as_uri()
        resolve_name("vllm.distributed:init_distributed_environment")(1, 0, store, 0, "gloo")
        resolve_name("vllm.distributed:ensure_model_parallel_initialized")(1, 1)
        self.layer = self.get_model(vllm_config=config).model.layers[0].mlp.experts.routed_experts
        if type(self.layer.quant_method).__module__.startswith("hostmoe") != self.is_ours:
            raise CannotRun(f"vLLM has chosen {type(self.layer.quant_method).__name__}")
        self.layer._ensure_moe_quant_config_init()
        self.contexts.enter_context(resolve_name("vllm.forward_context:set_forward_context")(None, config))

    def experts(self, states: Any, ids: Any, weights: Any) -> Any:
        return self.layer.forward_modular(states, weights, ids)
