"""The function that transformers calls for a layer's experts, and its custom operator."""

import contextlib
import functools
import itertools
import os
import threading
import weakref
from typing import Any

import torch

from .. import Activation, Backend, Error, Experts, Layer
from .._runtimes import is_precise
from ..distributed import ShardedLayer
from ._activation import activation_of
from ._adapters import check_module
from ._in_place import bring_to_cpu, rows_of
from ._steps import devices_of
from ._weights import describe, sizes_of, weight_names

_backends: weakref.WeakValueDictionary[int, Backend] = weakref.WeakValueDictionary()  # by process


def default_backend() -> Backend:
    backend = _backends.get(os.getpid())
    if backend is None:
        on_gpu = torch.cuda.is_available()
        backend = Backend(share_cores=True)
        count_is_given = os.environ.get("HOSTMOE_THREADS", "").strip("0") != ""
        if on_gpu and not count_is_given and (cores := len(backend.info().cpus)) > 2:
            backend = Backend(threads=cores - 1, share_cores=True)  # the thread that drives the GPU spins
        _backends[os.getpid()] = backend
    return backend


class Attachment:
    """What a module keeps of hostmoe. Compiled graphs name it by its handle."""

    by_handle: weakref.WeakValueDictionary[int, "Attachment"] = weakref.WeakValueDictionary()
    _handles = itertools.count()
    backend: Backend

    def __init__(self) -> None:
        self.handle = next(self._handles)
        self.by_handle[self.handle] = self

    def layer(self) -> Layer | ShardedLayer:
        raise NotImplementedError

    def forward(self, states: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        layer = self.layer()
        inputs = states.contiguous(), ids.contiguous(), weights.contiguous()
        if states.is_cpu:
            return layer.forward(*inputs)
        if not states.is_cuda or torch.version.hip or isinstance(layer, ShardedLayer):
            return layer.forward(*(tensor.cpu() for tensor in inputs)).to(states.device)
        devices_of.setdefault(self.backend, set()).add(states.device)
        with torch.cuda.device(states.device):
            stream = torch.cuda.current_stream()
            try:
                layer.enqueue(stream, *inputs)
                output: torch.Tensor = layer.join(stream)
            except KeyboardInterrupt:
                with contextlib.suppress(Error):
                    layer.join(stream)  # or the layer would refuse every later batch
                raise
        return output


class Offloaded(Attachment):
    """The only copy of a module's weights."""

    def __init__(self, backend: Backend, layer: Layer | ShardedLayer) -> None:
        super().__init__()
        self.backend, self._layer = backend, layer

    def layer(self) -> Layer | ShardedLayer:
        return self._layer

    def __deepcopy__(self, memo: object) -> "Offloaded":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        raise Error(
            "a model whose experts hostmoe holds cannot be pickled: load it in each process", kind="invalid_argument"
        )


class OnOwnWeights(Attachment):
    """Computes from the module's own tensors, so it holds no copy that a write to them could leave behind."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self._module = weakref.ref(module)

    def _load(self, experts: Experts) -> Layer:
        self.backend = default_backend()
        return self.backend.load(experts, layout="in_place", precise=is_precise(), progress=lambda done, total: None)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of the module makes its own


class InPlace(OnOwnWeights):
    """Its layer lasts until the tensors are replaced. It keeps their memory, so no others can have their addresses."""

    _layer: Layer | None = None
    _places: object = None

    def _current_places(self) -> object:
        tensors = (getattr(self._module(), name) for name in weight_names(self._module()))
        return os.getpid(), [(each.data_ptr(), each.dtype, each.shape, each.stride()) for each in tensors]

    def layer(self) -> Layer:
        module = self._module()
        check_module(module)
        if self._layer is None or self._current_places() != self._places:
            bring_to_cpu(module)
            self._layer, self._places = self._load(describe(module)), self._current_places()
        return self._layer


class LoadedForEachCall(OnOwnWeights):
    """A layer copies biases, and cannot read rows of gate and up that alternate. So each call makes its own."""

    # All modules of a shape separate their rows in the same memory, one at a time.
    _scratches: weakref.WeakValueDictionary[object, torch.Tensor] = weakref.WeakValueDictionary()
    _lock = threading.Lock()

    @functools.cached_property
    def _activation(self) -> Activation:
        return activation_of(self._module(), sizes_of(self._module())[2])

    def _separate(self, alternating: torch.Tensor, ids: torch.Tensor) -> list[torch.Tensor]:
        """Gives gate and up, of which only the experts in `ids` are filled in."""
        pairs = torch.unflatten(alternating, 1, (-1, 2)).movedim(2, 0)
        with torch.inference_mode(False):
            self._scratch = self._scratches.setdefault((pairs.shape, pairs.dtype), pairs.new_empty(pairs.shape))
        for expert in set(ids.flatten().tolist()).intersection(range(len(alternating))):
            self._scratch[:, expert] = pairs[:, expert]
        return list(self._scratch)

    def forward(self, states: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        if states.is_cuda and torch.cuda.is_current_stream_capturing():
            raise Error("a CUDA graph of these experts needs hostmoe.transformers.offload(model)", kind="unsupported")
        module: Any = self._module()
        check_module(module)
        bring_to_cpu(module)
        inputs = [tensor.cpu().contiguous() for tensor in (states, ids, weights)]
        with self._lock:
            alternates = not module.is_concatenated
            separated = self._separate(rows_of(module, module.gate_up_proj.detach()), inputs[1]) if alternates else []
            return self._load(describe(module, self._activation, separated)).forward(*inputs).to(states.device)


@torch.library.custom_op("hostmoe::experts", mutates_args=())
def experts(states: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, handle: int) -> torch.Tensor:
    return Attachment.by_handle[handle].forward(states, ids, weights)


@experts.register_fake
def _(states: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, handle: int) -> torch.Tensor:
    return states.new_empty(states.shape)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def attach(module: Any) -> None:
    """The compiler runs this while it traces, and puts none of it in the graph."""
    if getattr(module, "_hostmoe", None) is None:
        is_plain = module.is_concatenated and not module.has_bias
        module._hostmoe = InPlace(module) if is_plain else LoadedForEachCall(module)


def experts_forward(
    module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    attach(module)
    attachment: Attachment = module._hostmoe
    # With gradients, the operator makes backward() fail where it would otherwise leave the experts out.
    if torch.compiler.is_compiling() or torch.is_grad_enabled():
        output: torch.Tensor = experts(hidden_states, top_k_index, top_k_weights, attachment.handle)
        return output
    return attachment.forward(hidden_states, top_k_index, top_k_weights)
