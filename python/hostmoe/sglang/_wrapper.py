"""kt-kernel's class for one layer, as upstream SGLang and the KTransformers fork call it."""

import math
import weakref
from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from .. import Activation, Error, Experts, Future, Layer
from .._runtimes import PlannedLoad, announce, check_sizes, log, stored_experts
from ._backend import shared_backend
from ._fork import attach_to_fork
from ._gpu_prefill import ExpertWriter
from ._weights import check_method, check_router_scales, open_checkpoint, stored_types


def generate_gpu_experts_masks(activation_freq: torch.Tensor, num_gpu_experts: int) -> torch.Tensor:
    """Marks that many of the most frequent experts in a [layers, experts] table."""
    ranks = activation_freq.cpu().flatten().argsort(descending=True, stable=True).argsort()
    return (ranks < num_gpu_experts).view(activation_freq.shape)


def as_rows(*tensors: torch.Tensor) -> list[torch.Tensor]:
    return [(each if each.ndim == 2 else each.reshape(-1, each.shape[-1])).contiguous() for each in tensors]


class KTMoEWrapper:
    """The GPU's experts are those below `num_gpu_experts`, or those in `gpu_experts_mask`.

    The fork changes that mask in place while it serves, so with a mask all experts are loaded. `threadpool_count`,
    `chunked_prefill_size` and `cpu_save` have no effect.
    """

    _capture_batch_sizes: ClassVar[list[int]] = []
    _instances: ClassVar["weakref.WeakSet[KTMoEWrapper]"] = weakref.WeakSet()

    def __init__(
        self,
        layer_idx: int,
        num_experts: int,
        num_experts_per_tok: int,
        hidden_size: int,
        moe_intermediate_size: int,
        gpu_experts_mask: torch.Tensor | None = None,
        cpuinfer_threads: int | None = None,
        threadpool_count: int | None = None,
        weight_path: str = "",
        chunked_prefill_size: int | None = None,
        cpu_save: bool = False,
        max_deferred_experts_per_token: int | None = None,
        method: str | None = "AMXINT4",
        numa_nodes: Sequence[int] | None = None,
        mode: str = "inference",
        num_gpu_experts: int | None = None,
        *,
        swiglu_limit: float = 0.0,
        swiglu_alpha: float = 0.0,
        **training_options: object,
    ) -> None:
        if mode != "inference":
            raise ValueError(f"hostmoe has only the mode 'inference', not {mode!r}: use kt-kernel for LoRA on experts")
        if training_options:
            raise TypeError(f"KTMoEWrapper got unexpected keyword arguments: {', '.join(training_options)}")
        check_method(method)
        if gpu_experts_mask is not None:  # Only the fork passes a mask.
            attach_to_fork()
        self.layer_idx = layer_idx
        self.num_experts = num_experts
        self.num_experts_per_tok = num_experts_per_tok
        self.hidden_size = hidden_size
        self.moe_intermediate_size = moe_intermediate_size
        self.weight_path = weight_path
        self.method = method
        self.max_deferred_experts_per_token = max_deferred_experts_per_token or 0

        self._left_out = range((num_gpu_experts or 0) if gpu_experts_mask is None else 0)
        if not 0 <= self._left_out.stop <= num_experts:
            raise ValueError(f"num_gpu_experts must be between 0 and {num_experts}, not {num_gpu_experts}")
        if gpu_experts_mask is not None and gpu_experts_mask.shape != (num_experts,):
            raise ValueError(f"gpu_experts_mask must have the shape [{num_experts}], not {[*gpu_experts_mask.shape]}")
        pinned = torch.cuda.is_available()
        self.gpu_experts_mask = torch.zeros(num_experts, dtype=torch.bool, device="cpu", pin_memory=pinned)
        self.gpu_experts_mask[: self._left_out.stop] = True
        if gpu_experts_mask is not None:
            self.gpu_experts_mask.copy_(gpu_experts_mask)
        self.num_gpu_experts = int(self.gpu_experts_mask.sum())

        self._activation = Activation(limit=swiglu_limit) if swiglu_limit else None
        if swiglu_alpha:
            self._activation = Activation("swiglu_oai", limit=swiglu_limit or math.inf, alpha=swiglu_alpha)
        self._backend, self._deferral = shared_backend(cpuinfer_threads or 0, tuple(numa_nodes or ()))
        self._deferral.add_layer(layer_idx, defers=self.max_deferred_experts_per_token > 0)
        if gpu_experts_mask is not None:
            self._deferral.layers_have_own_streams = True
        self._layer: Layer | None = None
        self._future: Future | None = None
        self._given_types: set[str] = set()
        self._writer: ExpertWriter | None = None
        self._writes: list[Future] = []
        self._instances.add(self)

    def __repr__(self) -> str:
        return f"KTMoEWrapper(layer_idx={self.layer_idx}, layer={self._layer!r})"

    def load_weights(self, physical_to_logical_map_cpu: torch.Tensor | None = None) -> None:
        checkpoint, layer = open_checkpoint(str(self.weight_path), self.method), self.layer_idx
        experts = checkpoint.experts(layer, self._activation) if self._activation else stored_experts(checkpoint, layer)
        check_router_scales(experts, self.weight_path)
        # The fork has built all of this stage's layers by now, and they may be only some of the checkpoint's.
        layers = sum(each._backend is self._backend for each in self._instances)
        self.load_experts(experts, physical_to_logical_map_cpu, model_layers=layers)
        self._given_types = set()

    def load_weights_from_tensors(
        self,
        gate_proj: torch.Tensor,
        up_proj: torch.Tensor,
        down_proj: torch.Tensor,
        physical_to_logical_map_cpu: torch.Tensor | None = None,
    ) -> None:
        weights = (tensor.detach().cpu().contiguous() for tensor in (gate_proj, up_proj, down_proj))
        experts = Experts(*weights, activation=self._activation, name=f"layer {self.layer_idx}")
        self.load_experts(experts, physical_to_logical_map_cpu)
        self._given_types = {"BF16" if gate_proj.dtype == torch.bfloat16 else str(gate_proj.dtype)}

    def check_sizes(self, experts: Experts, logical_ids: torch.Tensor | None) -> None:
        wanted = self.num_experts, self.hidden_size, self.moe_intermediate_size
        count = None if logical_ids is None else len(logical_ids)
        check_sizes(experts, wanted, f"layer {self.layer_idx} of {self.weight_path}", count=count)

    def plan_load(self, experts: Experts, **options: Any) -> PlannedLoad:
        return PlannedLoad(self._backend, experts, self.num_experts - len(self._left_out), options)

    def load_experts(self, experts: Experts, logical_ids: torch.Tensor | None, **options: Any) -> None:
        self.check_sizes(experts, logical_ids)
        expert_map = () if logical_ids is None else logical_ids.tolist()
        self._layer = self._backend.load(experts, expert_map=expert_map, left_out=self._left_out, **options)
        self._writer = None
        # Both SGLang and the fork build all layers before they load any, so the last load finds none waiting.
        layers = [each._layer for each in self._instances if each._backend is self._backend]
        if None not in layers:
            announce(log.info, self._backend, [layer for layer in layers if layer is not None])

    def loaded_layer(self) -> Layer:
        if self._layer is None:
            raise Error(f"layer {self.layer_idx} is called before load_weights", kind="invalid_argument")
        return self._layer

    def submit_forward(
        self, hidden_states: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor, cuda_stream: int | None
    ) -> None:
        """The inputs may be overwritten afterwards. Without a stream, they are CPU tensors and nothing is deferred."""
        layer = self.loaded_layer()
        inputs = as_rows(hidden_states, topk_ids, topk_weights)
        mask = self.gpu_experts_mask
        if cuda_stream is None:
            self._future = layer.submit(*(tensor.clone() for tensor in inputs), skipped_experts=mask.clone())
            return
        deferred = self.max_deferred_experts_per_token if self._deferral.may_defer(self.layer_idx) else 0
        with self._deferral.stream_for(cuda_stream, hidden_states) as stream:
            self._deferral.note_call(stream, deferred > 0)
            layer.enqueue(stream, *inputs, skipped_experts=mask, deferred_experts=deferred)

    def sync_forward(self, hidden_states: torch.Tensor, cuda_stream: int | None) -> torch.Tensor:
        if cuda_stream is not None:
            with self._deferral.stream_for(cuda_stream, hidden_states) as stream:
                output: torch.Tensor = self.loaded_layer().join(stream)
        elif self._future is not None:
            future, self._future = self._future, None
            output = future.wait()
        else:
            raise Error("sync_forward is called before submit_forward", kind="invalid_argument")
        return output.view(hidden_states.shape)

    def forward(
        self, hidden_states: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor, cuda_stream: int | None
    ) -> torch.Tensor:
        if cuda_stream is None:
            inputs = as_rows(hidden_states, topk_ids, topk_weights)
            output: torch.Tensor = self.loaded_layer().forward(*inputs, skipped_experts=self.gpu_experts_mask)
            return output.view(hidden_states.shape)
        self.submit_forward(hidden_states, topk_ids, topk_weights, cuda_stream)
        return self.sync_forward(hidden_states, cuda_stream)

    def submit_write_weight_scale_to_buffer(
        self,
        gpu_tp_count: int,
        expert_id: int,
        w13_weight_ptrs: Sequence[int],
        w13_scale_ptrs: Sequence[int],
        w2_weight_ptrs: Sequence[int],
        w2_scale_ptrs: Sequence[int],
    ) -> None:
        """Starts writing an expert for the fork's prefill on the GPU. Each list has an address for each GPU."""
        layer, buffers = self.loaded_layer(), (w13_weight_ptrs, w13_scale_ptrs, w2_weight_ptrs, w2_scale_ptrs)
        if any(len(addresses) != gpu_tp_count for addresses in buffers):
            raise ValueError(f"each list must have an address for each of the {gpu_tp_count} GPUs")
        if self._writer is None:
            types = self._given_types or stored_types(
                open_checkpoint(str(self.weight_path), self.method), self.layer_idx
            )
            self._writer = ExpertWriter(layer, self.method, types)
        self._writes.append(layer.write_experts([*self._writer.copies(expert_id, [*zip(*buffers, strict=True)])]))

    def sync_write_weight_scale_to_buffer(self) -> None:
        writes, self._writes = self._writes, []
        for write in writes:
            write.wait()

    @staticmethod
    def set_capture_batch_sizes(capture_bs: Sequence[int]) -> None:
        """Only remembered: hostmoe notices a capture itself, whatever its size."""
        KTMoEWrapper._capture_batch_sizes = list(capture_bs)

    @staticmethod
    def get_capture_batch_sizes() -> list[int]:
        return KTMoEWrapper._capture_batch_sizes

    @staticmethod
    def clear_buffer_cache() -> None:
        """There is none: staging memory belongs to the backend and to each graph."""
