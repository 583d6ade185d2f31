"""The experts module of transformers, in bf16. A configuration is an experts_implementation."""

import importlib

from .engine import CannotRun, Entry, Prepared
from .problem import Batch, Problem

# By name, since only their own environment has them.
torch = importlib.import_module("torch")
qwen = importlib.import_module("transformers.models.qwen3_moe.modeling_qwen3_moe")


class Engine:
    def __init__(self, entry: Entry, problem: Problem, threads: int, most_tokens: int) -> None:
        if problem.format != "bf16":
            raise CannotRun("no such format")
        torch.set_num_threads(threads)
        torch.set_grad_enabled(False)
        shape = problem.shape
        config = qwen.Qwen3MoeConfig(
            hidden_size=shape.hidden, moe_intermediate_size=shape.intermediate, num_experts=shape.experts
        )
        config._experts_implementation = entry.configuration
        torch.set_default_dtype(torch.bfloat16)
        self.module = qwen.Qwen3MoeExperts(config)
        targets = *self.module.gate_up_proj.chunk(2, dim=1), self.module.down_proj
        for matrix, target in zip(problem.matrices, targets, strict=True):
            for expert in range(shape.experts):
                target[expert] = torch.from_numpy(matrix.encoded[matrix.picks_of(expert)]).view(torch.bfloat16)

    def prepare(self, batch: Batch) -> Prepared:
        states, weights = (torch.from_numpy(array).bfloat16() for array in (batch.hidden_states, batch.router_weights))
        ids = torch.from_numpy(batch.expert_ids).long()

        def run() -> None:
            self.output = self.module(states, ids, weights)

        return Prepared(run, ids.numpy(), lambda: self.output.float().numpy())
