"""What the hosts on PyTorch share. They are imported by name, since only their own environments have them."""

import importlib
from typing import Any

from ..compare.engine import Prepared
from ..compare.problem import Batch

torch = importlib.import_module("torch")

# PyTorch gives a thread no fewer elements than this: see GRAIN_SIZE in ATen/TensorIterator.h.
ELEMENTS_FOR_A_THREAD = 32768


class TorchHost:
    ids_type, weights_type = torch.int32, torch.float32  # As the host's router gives them.

    def experts(self, states: Any, ids: Any, weights: Any) -> Any:
        raise NotImplementedError

    def prepare(self, batch: Batch) -> Prepared:
        torch.set_grad_enabled(False)
        states = torch.from_numpy(batch.hidden_states).bfloat16()
        ids = torch.from_numpy(batch.expert_ids).to(self.ids_type)
        weights = torch.from_numpy(batch.router_weights).to(self.weights_type)
        other_work = torch.zeros(ELEMENTS_FOR_A_THREAD * torch.get_num_threads())

        def run() -> None:
            # In a model, PyTorch's threads work between any two calls, so the cores change hands twice for each.
            other_work.zero_()
            self.output = self.experts(states, ids, weights)

        return Prepared(run, ids.numpy(), lambda: self.output.float().numpy())
