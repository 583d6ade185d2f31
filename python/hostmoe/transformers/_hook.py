"""The function that transformers calls for a layer's experts, and its custom operator."""

import contextlib
import ctypes
import itertools
import os
import weakref
from typing import Any

import torch

from .. import Backend, Error, Layer
from ..distributed import ShardedLayer
from ._adapters import check_module
from ._weights import describe, weight_names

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

    def __init__(self, layer: Layer | ShardedLayer) -> None:
        super().__init__()
        self._layer = layer

    def layer(self) -> Layer | ShardedLayer:
        return self._layer

    def __deepcopy__(self, memo: object) -> "Offloaded":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        raise Error(
            "a model whose experts hostmoe holds cannot be pickled: load it in each process", kind="invalid_argument"
        )


def fingerprint(weights: torch.Tensor) -> tuple[object, ...]:
    """Writes through `.data` leave no trace, so it samples the first bytes too."""
    address = weights.data_ptr()
    sample = ctypes.string_at(address, min(weights.nbytes, 256)) if weights.is_cpu and weights.is_contiguous() else None
    storage = weakref.ref(weights.untyped_storage())  # new weights may lie where freed ones were
    return address, storage, weights.dtype, weights.is_inference() or weights._version, sample


class Mirror(Attachment):
    """A packed copy of a module's weights, made when it is first needed and again after they change."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self._module = weakref.ref(module)
        self._names = weight_names(module)
        self._layer: Layer | None = None
        self._packed_from: object = None

    def layer(self) -> Layer:
        module = self._module()
        check_module(module)
        source = os.getpid(), [fingerprint(getattr(module, name)) for name in self._names]
        if self._layer is None or source != self._packed_from:
            backend, self._layer = default_backend(), None
            self._layer, self._packed_from = backend.load(describe(module)), source
        return self._layer

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of the module makes its own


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
        module._hostmoe = Mirror(module)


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
