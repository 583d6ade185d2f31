"""The function that transformers calls for a layer's experts, and what it keeps with each module."""

import ctypes
import itertools
import os
import traceback
import weakref
from collections.abc import Callable
from typing import Any

import torch

from .. import Backend, Error, Layer, _operator
from .._runtimes import announce, call_on_stream, log, start_backend
from ..distributed import ShardedLayer
from ._adapters import check_module
from ._gpu import ModelTiers
from ._in_place import bring_to_cpu
from ._steps import devices_of
from ._weights import describe, weight_names

# The key is the process's id, because a child of fork() cannot use its parent's backend.
_backends: weakref.WeakValueDictionary[int, Backend] = weakref.WeakValueDictionary()


def default_backend() -> Backend:
    backend = _backends.get(os.getpid())
    if backend is None:
        # A server's thread spins all the time, but this one only while it waits for the GPU. So of two cores it gets
        # none to itself, which would halve the speed of a prompt.
        gpu_drivers = 1 if torch.cuda.is_available() else 0
        backend = _backends[os.getpid()] = start_backend(gpu_drivers, fewest_workers=2, share_cores=True)
    return backend


class Attachment:
    """What a module keeps of hostmoe. Compiled graphs name it by its handle."""

    by_handle: weakref.WeakValueDictionary[str, "Attachment"] = weakref.WeakValueDictionary()
    _handles = itertools.count()
    backend: Backend
    tiers: ModelTiers | None = None

    def __init__(self) -> None:
        self.handle = str(next(self._handles))
        self.by_handle[self.handle] = self

    def layer(self) -> Layer | ShardedLayer:
        raise NotImplementedError

    def forward(self, states: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        layer = self.layer()
        inputs = states.contiguous(), ids.contiguous(), weights.contiguous()
        if isinstance(layer, ShardedLayer) or not (states.is_cpu or (states.is_cuda and not torch.version.hip)):
            return layer.forward(*(tensor.cpu() for tensor in inputs)).to(states.device)

        def on_cpu(skipped: torch.Tensor | None, meanwhile: Callable[[], None]) -> torch.Tensor:
            stream = torch.cuda.current_stream() if states.is_cuda else None
            output: torch.Tensor = call_on_stream(layer, stream, inputs, meanwhile, skipped=skipped)
            return output

        tier = None if self.tiers is None else self.tiers.by_device.get(states.device)
        if tier is None and states.is_cpu:
            return layer.forward(*inputs)
        if states.is_cuda:
            devices_of.setdefault(self.backend, set()).add(states.device)
        with torch.cuda.device(states.get_device()):
            return on_cpu(None, lambda: None) if tier is None else tier.forward(layer, inputs, on_cpu, lambda: None)


_operator.finders["transformers"] = lambda handle: Attachment.by_handle[handle].forward


class Offloaded(Attachment):
    """The only copy of a module's weights."""

    def __init__(self, backend: Backend, layer: Layer | ShardedLayer, tiers: ModelTiers | None) -> None:
        super().__init__()
        self.backend, self._layer, self.tiers = backend, layer, tiers

    def layer(self) -> Layer | ShardedLayer:
        return self._layer

    def __deepcopy__(self, memo: object) -> "Offloaded":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        raise Error(
            "a model whose experts hostmoe holds cannot be pickled: load it in each process", kind="invalid_argument"
        )


def name_in_running_model(module: torch.nn.Module) -> str:
    """Returns a name such as model.layers.3.mlp.experts, or "" if no model is calling the module.

    A module knows neither its name nor its parents, and transformers hands the hook nothing else. But the model is
    among the callers, as the outermost module that contains this one.
    """
    callers = [frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None)]
    models = (caller for caller in reversed(callers) if isinstance(caller, torch.nn.Module))
    return next((name for model in models for name, each in model.named_modules() if each is module), "")


class InPlace(Attachment):
    """Computes from the module's own tensors, so it holds no copy that a write to them could leave behind.

    It notices that the tensors have been replaced by their addresses, and then loads a new layer. That is safe because
    the old layer keeps their memory, which no other tensor can therefore get. A layer does copy biases, but those are
    small enough to be compared in each call.
    """

    _announced: weakref.WeakSet[Backend] = weakref.WeakSet()

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self._module = weakref.ref(module)
        self._layer: Layer | None = None
        self._places: object = None
        self._biases: list[tuple[torch.Tensor, torch.Tensor]] = []  # Each bias's bytes, and a copy of them.

    def _current_places(self, module: Any) -> object:
        tensors = (getattr(module, name) for name in weight_names(module))
        return os.getpid(), [(each.data_ptr(), each.dtype, each.shape, each.stride()) for each in tensors]

    def _load(self, module: Any) -> Layer:
        bring_to_cpu(module)
        self.backend = default_backend()
        # It gets no router. The workers would then read the tensors between calls, when PyTorch may free a storage's
        # memory, as share_memory_() does.
        experts = describe(module, name_in_running_model(module))
        layer = self.backend.load(experts, layout="in_place", progress=lambda done, total: None)
        if self.backend not in self._announced:  # The hook meets one layer at a time, and never the whole model.
            self._announced.add(self.backend)
            announce(log.warning, self.backend, [layer], "reads the experts from the model's own tensors")
        return layer

    def layer(self) -> Layer:
        module: Any = self._module()
        check_module(module)
        is_current = self._current_places(module) == self._places and all(torch.equal(*each) for each in self._biases)
        if self._layer is None or not is_current:
            self._layer = self._load(module)
            self._places = self._current_places(module)
            biases = [getattr(module, name).detach() for name in weight_names(module) if name.endswith("_bias")]
            self._biases = [(each.view(torch.uint8), each.view(torch.uint8).clone()) for each in biases]
        return self._layer

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy of the module gets None, and makes its own at its first call.


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def attach(module_id: int) -> None:
    """The compiler runs this while it traces, and puts none of it in the graph.

    PyTorch 2.11 cannot pass a module to such a function, so it gets the address of one that its caller holds.
    """
    module: Any = ctypes.cast(module_id, ctypes.py_object).value
    if getattr(module, "_hostmoe", None) is None:
        module._hostmoe = InPlace(module)


def experts_forward(
    module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    attach(id(module))
    attachment: Attachment = module._hostmoe
    inputs = hidden_states, top_k_index, top_k_weights
    if not torch.compiler.is_compiling() and attachment.tiers is not None:
        attachment.tiers.start(hidden_states, top_k_index.shape[-1])
    # With gradients, the operator makes backward() fail where it would otherwise leave the experts out.
    if torch.compiler.is_compiling() or torch.is_grad_enabled():
        output: torch.Tensor = _operator.experts(*inputs, "transformers", attachment.handle)
        return output
    return attachment.forward(*inputs)
