"""Builds and loads a model in this process with vLLM's own code, but without an engine."""

import os
import tempfile
from contextlib import contextmanager

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import get_model

os.environ["HOSTMOE_VLLM"] = "1"  # vLLM loads its plug-ins with the first EngineArgs.
torch.compiler.set_stance("force_eager")  # Even in eager mode, vLLM would compile its routers for minutes.


def configure(folder, **arguments):
    usual = {"dtype": "float32", "max_model_len": 128, "skip_tokenizer_init": True, "enforce_eager": True}
    return EngineArgs(model=str(folder), **usual | arguments).create_engine_config()


class Loaded:
    def __init__(self, folder, **arguments):
        self.config = configure(folder, **arguments)
        with set_current_vllm_config(self.config), tempfile.TemporaryDirectory() as meeting_place:
            if not torch.distributed.is_initialized():
                init_distributed_environment(1, 0, f"file://{meeting_place}/store", 0, "gloo")
                ensure_model_parallel_initialized(1, 1)
            self.model = get_model(vllm_config=self.config)
        self.layers = self.model.model.layers

    def stack(self, number):
        return self.layers[number].mlp.experts.routed_experts

    @contextmanager
    def running(self, **context):
        with torch.no_grad(), set_forward_context(None, self.config, **context):
            yield

    def mlp(self, number, states):
        with self.running():
            return self.layers[number].mlp(states.clone())


def random_states(tokens, seed=0):
    return torch.randn(tokens, 64, generator=torch.Generator().manual_seed(seed))


@torch.no_grad()
def expected_mlp(model, number, states):
    """What the same layer gives in transformers."""
    output = model.model.layers[number].mlp(states[None])
    return (output[0] if isinstance(output, tuple) else output)[0]
