"""How upstream SGLang's FusedMoE layer computes when some of its experts are hostmoe's."""

import math
import re
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.eplb.expert_location import get_global_expert_location_metadata
from sglang.srt.layers.moe.kt_ep_wrapper import mask_cpu_expert_ids
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.moe.topk import TopKOutputChecker
from sglang.srt.layers.moe.utils import MoeRunnerBackend
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod
from sglang.srt.runtime_context import get_parallel
from sglang.srt.utils import is_cuda

from .. import Activation, Experts
from .._drafts import StoredLayer
from .._gguf import is_hub_file
from .._gpu.tier import Tier, Work
from .._runtimes import PlannedLoad, call_on_stream, stored_experts
from . import _backend
from ._loading import Source, current_build
from ._weights import check_router_scales, stored_types
from ._wrapper import KTMoEWrapper, as_rows


def share_of_this_scheduler() -> _backend.Share:
    """Each replica and each pipeline stage on this host has a backend, in its tensor-parallel rank 0."""
    parallel = get_parallel()
    stages_here = max(parallel.pp_size // parallel.nnodes, 1)
    hosts_of_a_stage = max(parallel.nnodes // parallel.pp_size, 1)
    replica = parallel.dp_rank if parallel.dp_size > 1 else 0
    return _backend.Share(
        rank=replica * stages_here + parallel.pp_rank % stages_here,
        ranks=parallel.dp_size * stages_here,
        schedulers=parallel.tp_size // hosts_of_a_stage,
    )


def activation_of(runner: Any) -> Activation | None:
    """What SGLang's kernels compute for a layer with SiLU, if its MoeRunnerConfig says all of that."""
    if not runner.is_gated or runner.apply_router_weight_on_input or runner.gemm1_beta not in (None, 1):
        return None
    if runner.gemm1_alpha is not None:
        return Activation("swiglu_oai", limit=runner.gemm1_clamp_limit or math.inf, alpha=runner.gemm1_alpha)
    if runner.gemm1_clamp_limit is not None:
        return Activation("swiglu_capped", limit=runner.gemm1_clamp_limit)
    return Activation(limit=runner.swiglu_limit or 0)


def bits_asked_for(layer: Any, gpu_method: Any, stored: StoredLayer) -> int | None:
    """The size to which SGLang would round this layer's float experts while it loads them, if it would."""
    if layer.quant_config is None or isinstance(gpu_method, UnquantizedFusedMoEMethod):
        return None
    if not stored_types(stored.checkpoint, stored.number) <= {"BF16", "F16", "F32"}:
        return None
    names = f"{layer.quant_config.get_name()} {type(gpu_method).__name__}".lower()
    return 4 if re.search("fp4|int4|w4", names) else 8


def logical_ids_of(layer: Any) -> Any:
    locations = get_global_expert_location_metadata() if layer.uses_expert_location else None
    return None if locations is None else locations.physical_to_logical_map_cpu[layer.layer_id]


def routes_by_itself(layer: Any, gpu_method: Any) -> bool:
    """Two of FlashInfer's kernels take the router's logits, and so cannot be told which experts to pass over."""
    is_int4 = type(getattr(layer, "scheme", None)).__name__ == "CompressedTensorsMxInt4MoE"
    return is_int4 or getattr(gpu_method, "_fi_kernel", None) == "trtllm_sm100"


class KTEPWrapperMethod(FusedMoEMethodBase):  # type: ignore[misc]
    """Takes the place of SGLang's class of this name, by which FusedMoE's weight loader knows it.

    It is not derived from that class, because models disagree about who applies the routed scaling factor under it:
    DeepSeek scales the sum, GLM does so only in a graph, and others never. This one looks to them like any method
    for the GPU, and scales as one does.
    """

    # If this were Triton's, Beam would run those kernels itself, on the GPU's experts alone. It fails on None.
    runner = SimpleNamespace(runner_backend=MoeRunnerBackend.AUTO)

    def __init__(self, gpu_method: Any, source: Source) -> None:
        self.gpu_method = gpu_method or UnquantizedFusedMoEMethod()  # A layer that ModelOpt excludes has none.
        self.kt_config, self._source = source.config, source
        self._found: tuple[StoredLayer, Experts, int | None] | None = None
        self.num_gpu_experts = self.gpu_method.num_gpu_experts = source.config.num_gpu_experts
        self.wrapper: KTMoEWrapper | None = None
        self.tier: Tier | None = None
        self._routed_scale = 1.0

    def __getattr__(self, name: str) -> Any:
        if name == "gpu_method":  # A copy is asked for attributes before it has any.
            raise AttributeError(name)
        return getattr(self.gpu_method, name)

    def create_weights(self, layer: Any, num_experts: int, hidden_size: int, **keywords: Any) -> None:
        runner, config = layer.moe_runner_config, self.kt_config
        if runner.activation != "silu" or runner.no_combine or runner.num_fused_shared_experts:
            raise ValueError(
                "in SGLang, hostmoe runs only SiLU experts whose outputs are summed, with no fused shared expert: "
                f"serve the model of {layer.layer_name} without it"
            )
        if not 0 <= self.num_gpu_experts <= num_experts:
            raise ValueError(f"--kt-num-gpu-experts must be between 0 and {num_experts}, not {self.num_gpu_experts}")
        if self.num_gpu_experts > 0 and routes_by_itself(layer, self.gpu_method):
            raise ValueError(
                "this format's FlashInfer kernel cannot share a layer with hostmoe: use --moe-runner-backend marlin, "
                "or leave out --kt-num-gpu-experts"
            )
        layer.num_local_experts = self.num_gpu_experts  # Some methods go by this, and not by their argument.
        # SGLang looks for this reason before it overwrites any weight.
        layer._derived_weight_cache_error = "hostmoe cannot update its experts while serving: restart the server"
        self.gpu_method.create_weights(
            layer=layer, num_experts=self.num_gpu_experts, hidden_size=hidden_size, **keywords
        )
        if get_parallel().tp_rank == 0:
            _backend.share, _backend.is_cpu_engine = share_of_this_scheduler(), not torch.cuda.is_available()
            self.wrapper = KTMoEWrapper(
                config.layer_idx,
                num_experts,
                layer.top_k,
                layer.hidden_size_unpadded,
                keywords["moe_intermediate_size"],
                num_gpu_experts=self.num_gpu_experts,
                cpuinfer_threads=config.cpuinfer_threads,
                method=config.method,
                max_deferred_experts_per_token=config.max_deferred_experts_per_token,
            )
            if (build := current_build.get()) is not None:
                build.plans.append(lambda: self.plan_load(layer))

    def plan_load(self, layer: Any) -> PlannedLoad:
        assert self.wrapper is not None
        _, experts, bits = self.find_experts(layer)
        return self.wrapper.plan_load(experts, quantize_bits=bits)

    def find_experts(self, layer: Any) -> tuple[StoredLayer, Experts, int | None]:
        """Gives where they are, their description and the bits to round them to. It reads no weights."""
        if self._found is None:
            assert self.wrapper is not None
            stored = self._source.find()
            # The layer's settings count only in a family that we do not know, and only for a plain FusedMoE: a model's
            # own subclass may compute something else than they say.
            stated = activation_of(layer.moe_runner_config) if type(layer).__name__ == "FusedMoE" else None
            experts = stored_experts(stored.checkpoint, stored.number, if_unknown=stated)
            file = stored.checkpoint.files[0]
            self.wrapper.weight_path = str(file.parent if is_hub_file(file) else file)
            check_router_scales(experts, self.wrapper.weight_path)
            self.wrapper.check_sizes(experts, logical_ids_of(layer))
            bits = bits_asked_for(layer, self.gpu_method, stored) if self._source.is_models_own else None
            self._found = stored, experts, bits
        return self._found

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        if is_cuda():  # On the CPU engine, the models apply the factor themselves.
            self._routed_scale = moe_runner_config.routed_scaling_factor or 1.0
        moe_runner_config.routed_scaling_factor = None
        moe_runner_config.num_local_experts = self.num_gpu_experts
        self.moe_runner_config = moe_runner_config
        self.gpu_method.create_moe_runner(layer, moe_runner_config)

    def get_moe_runner_backend(self, layer: Any) -> Any:
        return self.gpu_method.get_moe_runner_backend(layer)

    def get_moe_routing_method_type(self, layer: Any, requested_method: Any) -> Any:
        return self.gpu_method.get_moe_routing_method_type(layer, requested_method)

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.num_gpu_experts > 0:
            # NVFP4 has room for all experts' input scales and takes their maximum, but only the GPU's are loaded.
            for parameter in layer.parameters():
                if getattr(parameter, "_sglang_require_global_experts", False):
                    parameter.data = parameter.data[: self.num_gpu_experts]
            self.gpu_method.process_weights_after_loading(layer)
        if self.wrapper is not None:
            stored, experts, bits = self.find_experts(layer)
            self._found = None
            self.wrapper.load_experts(experts, logical_ids_of(layer), quantize_bits=bits)
            stored.close()

    def compute(self, wrapper: KTMoEWrapper, inputs: Sequence[torch.Tensor], meanwhile: Work) -> torch.Tensor:
        states, ids, weights = inputs
        stream = torch.cuda.current_stream(states.device).cuda_stream if states.is_cuda else None
        if self.tier is not None:
            layer, rows = wrapper.loaded_layer(), as_rows(*inputs)
            return self.tier.forward(
                layer, rows, lambda skipped, work: call_on_stream(layer, stream, rows, work, skipped=skipped), meanwhile
            ).view(states.shape)
        if stream is None:  # Nothing can overlap, and a blocking call lets PyTorch's own threads compute.
            output = wrapper.forward(states, ids, weights, None)
            meanwhile()
            return output
        wrapper.submit_forward(states, ids, weights, stream)
        meanwhile()
        return wrapper.sync_forward(states, stream)

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        states, routing = dispatch_output.hidden_states, dispatch_output.topk_output
        if TopKOutputChecker.format_is_bypassed(routing):
            routing = routing.to_standard()
        theirs: list[torch.Tensor] = []

        def run_gpu_method() -> None:
            """It may overwrite the states and the ids, so it must come after our last read of them."""
            if self.num_gpu_experts > 0:
                masked = routing._replace(topk_ids=mask_cpu_expert_ids(routing.topk_ids, self.num_gpu_experts))
                result = self.gpu_method.apply(layer, dispatch_output._replace(topk_output=masked)).hidden_states
                theirs.append(result[..., : states.shape[-1]])  # Some kernels pad their rows.

        if self.wrapper is None:
            run_gpu_method()
            output = theirs[0] if theirs else None
        else:
            output = self.compute(self.wrapper, (states, routing.topk_ids, routing.topk_weights), run_gpu_method)
            output = output.add_(theirs[0]) if theirs else output

        if output is None:
            output = torch.zeros_like(states)
        elif self._routed_scale != 1.0 and not layer.should_fuse_routed_scaling_factor_in_topk:
            output.mul_(self._routed_scale)
        return StandardCombineInput(hidden_states=output)
