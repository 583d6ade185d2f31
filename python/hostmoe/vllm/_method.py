"""The method by which one of vLLM's layers holds and computes its experts."""

import functools
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from vllm import envs
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.runner.shared_experts import SharedExpertsOrder
from vllm.platforms import current_platform

from .. import Backend, Error, Experts, Layer, _operator
from .._drafts import KEEP_DRAFT_ON_GPU, StoredLayer, draft_place, else_on_gpu
from .._gguf import check_layers
from .._gpu.tier import Tier
from .._runtimes import PlannedLoad, announce, call_on_stream, log, plan_model, start_backend
from . import _steps
from ._loading import LOAD_FORMATS, Load, current_load, is_building_draft, is_strict
from ._settings import check_config, chosen_layers, refusal
from ._weights import activation_of, bits_asked_for, experts_of, router_scales_of

# Any other subclass of RoutedExperts computes something of its own, which hostmoe would leave out.
KNOWN_LAYERS = ("RoutedExperts", "GptOssRoutedExperts", "TransformersRoutedExperts")

# The models' loaders look up a parameter for each tensor of an expert, by these names after "w13_" or "w2_".
TENSOR_NAMES = (
    *("weight", "bias", "weight_scale", "weight_scale_inv", "weight_scale_2", "weight_global_scale"),
    *("weight_packed", "weight_shape", "weight_zero_point", "weight_g_idx"),
    *("qweight", "qzeros", "scales", "g_idx"),
    *("input_scale", "input_global_scale", "input_zero_point"),
)


@functools.cache
def shared_backend(gpus: int) -> Backend:
    # vLLM has a graph for each layer and batch size, but replays only one at a time.
    return start_backend(gpus, share_cores=gpus == 0, graphs_share_staging=True)


def backend_for(config: Any) -> Backend:
    return shared_backend(0 if current_platform.is_cpu() else config.parallel_config.local_world_size)


def stream_of(states: torch.Tensor) -> Any:
    """The stream that vLLM is working on, or None on its CPU platform."""
    return torch.cuda.current_stream(states.device) if states.is_cuda else None


def without_padding(ids: torch.Tensor) -> torch.Tensor:
    """vLLM pads a batch to the size of a graph. Unless those rows' ids are -1, we would read experts for them."""
    padding = get_forward_context().is_padding if envs.VLLM_MOE_SKIP_PADDING else None
    if padding is None or len(padding) != len(ids):
        return ids
    return ids.masked_fill(padding.unsqueeze(1), -1)


class Placeholder(torch.nn.Parameter):
    """An empty parameter, into which vLLM believes that it loads."""

    weight_loader: Callable[..., bool]

    def copy_(self, *arguments: Any, **keywords: Any) -> "Placeholder":
        self.weight_loader()  # The loader of gpt-oss copies its float weights itself.
        return self


class HostExperts(FusedMoEMethodBase):  # type: ignore[misc]
    """The first rank computes all experts. The others give zeros, to which vLLM adds the first's result."""

    mk_can_overlap_shared_experts = True  # vLLM then leaves it to `apply` to run the shared experts.
    topk_indices_dtype = torch.int32

    def __init__(self, layer: Any, load: Load, find_layer: Callable[[], StoredLayer]) -> None:
        """Whatever is wrong with the files is refused here, before the long wait for the weights."""
        super().__init__(layer.moe_config)
        self.config, self.name = load.config, layer.layer_name
        self.bits = bits_asked_for(layer) if load.gguf is None else None  # The user has chosen that file's formats.
        self.has_placeholders = not is_strict(load.model_config)
        self.is_draft, self.is_loaded = load.is_draft, False
        self.tier: Tier | None = None
        self.host_layer: Layer | None = None
        self.source: tuple[StoredLayer, Experts] | None = None
        if self.moe.tp_rank == 0:
            stored = find_layer()
            self.source = stored, experts_of(stored, layer, load)

    def create_weights(self, layer: torch.nn.Module, **sizes: Any) -> None:
        for name in TENSOR_NAMES if self.has_placeholders else ():
            for stack in ("w13", "w2"):
                placeholder = Placeholder(torch.empty(0), requires_grad=False)
                placeholder.weight_loader = self.discard_weights
                layer.register_parameter(f"{stack}_{name}", placeholder)

    def discard_weights(self, *arguments: Any, **keywords: Any) -> bool:
        if self.is_loaded:
            raise refusal("weights that are loaded again", "restart the server")
        return True

    def get_fused_moe_quant_config(self, layer: torch.nn.Module) -> None:
        return None

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        if self.is_loaded:
            return
        self.is_loaded = True
        if self.source is not None:
            (stored, experts), self.source, backend = self.source, None, backend_for(self.config)
            self.host_layer = backend.load(experts, quantize_bits=self.bits)
            stored.close()
            _steps.failures.backends.add(backend)

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any,
        shared_experts_input: torch.Tensor | None,
    ) -> torch.Tensor:
        def run_shared_experts() -> None:
            if shared_experts is not None:
                shared_experts(shared_experts_input, SharedExpertsOrder.MK_INTERNAL_OVERLAPPED)

        if self.moe.tp_rank != 0:
            run_shared_experts()
            return torch.zeros_like(x)
        states, ids, weights = x.contiguous(), topk_ids.contiguous(), topk_weights.contiguous()
        stream = stream_of(x)
        if stream is None:
            run_shared_experts()
            # On the CPU, unlike on a GPU, vLLM's compiler traces this method.
            output: torch.Tensor = _operator.experts(states, ids, weights, "vllm", layer.layer_name)
        else:
            if _steps.is_profiling:  # Only the GPU's memory is being measured, and the CPU could take minutes.
                ids = torch.full_like(ids, -1)
            output = self.compute(stream, (states, without_padding(ids), weights), run_shared_experts)
        return output

    def compute(self, stream: Any, inputs: Sequence[torch.Tensor], meanwhile: Callable[[], None]) -> torch.Tensor:
        layer = self.loaded_layer()

        def on_cpu(skipped: torch.Tensor | None, work: Callable[[], None]) -> torch.Tensor:
            output: torch.Tensor = call_on_stream(layer, stream, inputs, work, _steps.failures, skipped)
            return output

        return on_cpu(None, meanwhile) if self.tier is None else self.tier.forward(layer, inputs, on_cpu, meanwhile)

    def loaded_layer(self) -> Layer:
        if self.host_layer is None:
            raise Error(f"vLLM calls {self.name} before it has loaded it", kind="invalid_argument")
        return self.host_layer


def forward_of(layer_name: str) -> Callable[..., torch.Tensor]:
    """Several models in one process may use the same name, so this looks in the one that is running."""
    method: HostExperts = get_forward_context().no_compile_layers[layer_name].routed_experts.quant_method
    return lambda *inputs: method.compute(None, inputs, lambda: None)


_operator.finders["vllm"] = forward_of


def host_methods(config: Any) -> list[HostExperts]:
    """Those of the layers that vLLM has built so far."""
    layers = config.compilation_config.static_forward_context.values()
    methods = (getattr(getattr(layer, "routed_experts", None), "quant_method", None) for layer in layers)
    return [method for method in methods if isinstance(method, HostExperts)]


def planned_loads(config: Any) -> Iterator[PlannedLoad]:
    for method in host_methods(config):
        if method.source is not None:
            _, experts = method.source
            yield PlannedLoad(backend_for(config), experts, experts.count, {"quantize_bits": method.bits})


def fit_to_gguf(load: Load, model: Any) -> None:
    sources = [method.source for method in host_methods(load.config) if method.source is not None]
    if sources and chosen_layers() is None:
        settings = load.model_config
        check_layers(load.checkpoint, load.numbers, settings.get_total_num_hidden_layers(), settings.hf_text_config)
    for stored, experts in sources:
        if experts.includes_router_scales:
            load.router_scales += router_scales_of(model, stored.number)


def check_built_model(load: Load, model: Any) -> None:
    if load.gguf is not None:
        fit_to_gguf(load, model)
    advice = KEEP_DRAFT_ON_GPU if load.is_draft else "In vLLM, name fewer layers in HOSTMOE_VLLM_LAYERS"
    plan_model(list(planned_loads(load.config)), advice)
    if load.is_draft or load.numbers:
        return
    if load.model_config.is_moe and chosen_layers() is None:
        raise refusal(f"{load.model_config.architecture}, which has its own code for experts", "serve another model")
    if load.gguf is not None and chosen_layers() is None:
        raise refusal(f"a GGUF file for {load.model_config.architecture}, which has no experts", "unset HOSTMOE_GGUF")
    log.warning("hostmoe holds nothing: the chosen layers have no experts")


def report_load(config: Any) -> None:
    if layers := [method.host_layer for method in host_methods(config) if method.host_layer is not None]:
        # vLLM prints lines of the level "info" only for the loggers below its own.
        announce(logging.getLogger("vllm.hostmoe").info, backend_for(config), layers)


def check_layer(layer: Any, load: Load) -> None:
    advice = "set HOSTMOE_DRAFT=gpu" if load.is_draft else "leave its layer out of HOSTMOE_VLLM_LAYERS"
    if type(layer).__name__ not in KNOWN_LAYERS:
        raise refusal(f"{layer.layer_name}, which is a {type(layer).__name__}", advice)
    if layer.moe_config.is_lora_enabled:
        raise refusal("LoRA on the experts", "merge the adapter into the model")
    # The checkpoint's family decides this for hostmoe, and only Llama 4 has it.
    if layer.apply_router_weight_on_input != load.model_config.hf_text_config.model_type.startswith("llama4"):
        raise refusal(f"the place where {layer.layer_name} applies the router's weights", advice)
    activation_of(layer.moe_config)


def chosen_number(layer: Any) -> int | None:
    """The number of a layer of the main model, if hostmoe is to take it."""
    match, chosen = re.search(r"\blayers\.(\d+)\.", layer.layer_name), chosen_layers()
    return int(match[1]) if match and (chosen is None or int(match[1]) in chosen) else None


def check_bypass(layer: Any) -> None:
    """A subclass that picks its own method never asks for ours, and its experts would fill the GPU."""
    load = current_load.get()
    if load and not load.is_draft and chosen_number(layer) is not None:
        check_layer(layer, load)


def method_for_draft(layer: Any, load: Load) -> HostExperts | None:
    position, load.draft_layers = load.draft_layers, load.draft_layers + 1
    if draft_place() == "gpu":
        return None
    goes_to_cpu = False
    with else_on_gpu():
        if load.loader.load_config.load_format not in LOAD_FORMATS or is_strict(load.config.model_config):
            raise Error("this draft's loader reads the experts itself", kind="unsupported")
        check_layer(layer, load)
        goes_to_cpu = load.draft.goes_to_cpu(position, layer.moe_config.num_experts)
    return HostExperts(layer, load, lambda: load.draft.stored_layer(position)) if goes_to_cpu else None


def method_for(layer: Any) -> HostExperts | None:
    """For a RoutedExperts that vLLM is building. None leaves it to vLLM."""
    load = current_load.get()
    if load is None:
        if is_building_draft():
            return None
        raise refusal(f"{layer.layer_name}, which is built outside vLLM's usual loader", "use --load-format auto")
    if load.is_draft:
        return method_for_draft(layer, load)
    number = chosen_number(layer)
    if number is None:
        if chosen_layers() is None:
            log.warning("hostmoe leaves %s to vLLM: it has no number", layer.layer_name)
        return None
    check_config(load.config)
    check_layer(layer, load)
    if number in load.numbers:
        second = f"{layer.layer_name}, a second stack of experts with the number {number}"
        raise refusal(second, "leave its layer out of HOSTMOE_VLLM_LAYERS")
    load.numbers.add(number)
    return HostExperts(layer, load, lambda: StoredLayer(load.checkpoint, number))
