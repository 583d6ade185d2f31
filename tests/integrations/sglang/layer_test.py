"""SGLang's own loader, layers and models on our method, including branches that it takes only on a GPU."""

import contextlib
import json
import os
import shutil
import sys
from unittest import mock

import huggingface_hub
import pytest
import torch
from hub_cache import cache_model
from published import BY_BLOCK, write_checkpoint
from safetensors.torch import load_file, save_file
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed.bootstrap import init_parallel_runtime
from sglang.srt.eplb.expert_location import ExpertLocationMetadata
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.moe.utils import MoeRunnerBackend, current_moe_backends, draft_build_moe_backends
from sglang.srt.layers.quantization import modelopt_quant, mxfp4
from sglang.srt.layers.quantization.fp8 import Fp8Config
from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod
from sglang.srt.lora.layers import FusedMoEWithLoRA
from sglang.srt.managers.scheduler_components.output_streamer import SchedulerOutputStreamer
from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater
from sglang.srt.model_loader import get_model as load_model
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.runtime_context import SpawnRanks, get_exec, get_model, get_resources, publish
from support import error_of, random_call, random_weights, reference
from transformers import AutoModelForCausalLM

import hostmoe
from hostmoe import _runtimes
from hostmoe.sglang._loading import Build, build_model

STATES = torch.randn(9, 64, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module", autouse=True)
def scheduler(resolved, models, tmp_path_factory):
    """Makes this process what a scheduler is before it loads its model."""
    store = (tmp_path_factory.mktemp("scheduler") / "store").as_uri()
    with mock.patch.dict(os.environ, SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE=store):
        server_args = resolved(models["deepseek_v3"])
        publish(server_args, role="scheduler", ranks=SpawnRanks(world_rank=0, gpu_id=0))
        init_parallel_runtime(server_args=server_args, device="cpu", dist_port=0)
    with torch.no_grad():
        yield
    torch.distributed.destroy_process_group()


def last_block(folder, **settings):
    """The last layer's router, routed experts and shared expert."""
    config = ModelConfig(str(folder), dtype="float32")
    with get_exec().moe.override(**{"kt_weight_path": str(folder)} | settings):
        model = load_model(model_config=config, load_config=LoadConfig(), device_config=DeviceConfig("cpu"))
    return model.model.layers[-1].mlp


def assert_same(actual, expected):
    assert (actual - expected).norm() < 1e-5 * expected.norm()


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Gives a function after which a model's module takes its branches for CUDA, still with CPU tensors."""
    unscaled = UnquantizedFusedMoEMethod.apply

    def scaling_as_triton_does(self, layer, dispatch_output):
        result = unscaled(self, layer, dispatch_output)
        result.hidden_states.mul_(self.runner.config.routed_scaling_factor or 1)
        return result

    def switch(block):
        monkeypatch.setattr(UnquantizedFusedMoEMethod, "apply", scaling_as_triton_does)
        monkeypatch.setattr("hostmoe.sglang._method.is_cuda", lambda: True)
        monkeypatch.setattr(torch.cuda, "current_stream", mock.Mock())
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        monkeypatch.setattr(torch.cuda, "stream", lambda stream: contextlib.nullcontext())
        return mock.patch.object(sys.modules[type(block).__module__], "_is_cuda", True)

    return switch


@pytest.mark.parametrize("gpu_experts", [None, 0, 3, 8], ids=lambda count: f"{count}_on_the_gpu")
@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe"])
def test_routed_experts_are_scaled_once(models, as_on_a_gpu, family, gpu_experts):
    """The case without hostmoe shows that the stand-in for Triton scales as the models expect."""
    alone = last_block(models[family], kt_weight_path=None)
    expected = alone.forward_normal(STATES.clone())
    cuda_branches = as_on_a_gpu(alone)
    settings = {"kt_weight_path": None} if gpu_experts is None else {"kt_num_gpu_experts": gpu_experts}
    block = last_block(models[family], **settings)
    assert len(block.experts.w13_weight) == (8 if gpu_experts is None else gpu_experts)
    block.alt_stream = mock.Mock()
    with cuda_branches:
        assert_same(block.forward_normal(STATES.clone()), expected)
        assert_same(block.forward_normal_dual_stream(STATES.clone()), expected)  # It takes this one in a capture.


def test_the_factor_is_left_to_a_router_that_applies_it(models, as_on_a_gpu, monkeypatch):
    alone = last_block(models["deepseek_v3"], kt_weight_path=None)
    expected = alone.forward_normal(STATES.clone())
    cuda_branches = as_on_a_gpu(alone)
    monkeypatch.setattr(UnquantizedFusedMoEMethod, "fuse_routed_scaling_factor_in_topk", True, raising=False)
    block = last_block(models["deepseek_v3"], kt_num_gpu_experts=3)
    assert block.topk.topk_config.apply_routed_scaling_factor_on_output
    with cuda_branches:
        assert_same(block.forward_normal(STATES.clone()), expected)


@pytest.mark.parametrize("gpu_experts", [0, 3])
def test_both_sides_follow_the_table_of_expert_locations(models, monkeypatch, gpu_experts):
    folder, logical = models["deepseek_v3"], torch.tensor([5, 2, 7, 0, 3, 6, 1, 4])
    alone = last_block(folder, kt_weight_path=None)
    routing = alone.topk(STATES, alone.gate(STATES))
    expected = alone.experts(STATES.clone(), routing)
    table = ExpertLocationMetadata.init_by_mapping(ModelConfig(str(folder)), logical.repeat(3, 1))
    monkeypatch.setattr(get_resources(), "expert_location_metadata", table)
    block = last_block(folder, kt_num_gpu_experts=gpu_experts)
    physical = routing._replace(topk_ids=logical.argsort()[routing.topk_ids].int())
    assert_same(block.experts(STATES.clone(), physical), expected)


def test_without_gpu_experts_their_method_is_not_run(models, monkeypatch):
    for name in ("apply", "process_weights_after_loading"):
        monkeypatch.setattr(UnquantizedFusedMoEMethod, name, mock.Mock(side_effect=AssertionError))
    assert last_block(models["deepseek_v3"]).forward_normal(STATES.clone()).isfinite().all()


def test_an_fp8_layer_needs_no_gpu_experts(tmp_path):
    """That is the default, and SGLang's method for FP8 then holds empty weights and scales."""
    stored = write_checkpoint(tmp_path, "FP8", {1: random_weights(hidden=256, intermediate=128)})[1]
    quantization = Fp8Config.from_config(BY_BLOCK | {"activation_scheme": "dynamic"})
    with get_exec().moe.override(kt_weight_path=str(tmp_path)):
        layer = FusedMoE(6, 256, 128, layer_id=1, top_k=2, quant_config=quantization, prefix="experts")
    tensors = load_file(tmp_path / "model.safetensors")
    for name in ("weight", "weight_scale_inv"):
        parameter, tensor = getattr(layer, f"w2_{name}"), tensors[f"model.layers.1.mlp.experts.0.down_proj.{name}"]
        parameter.weight_loader(parameter, tensor, f"w2_{name}", shard_id="w2", expert_id=0)
    layer.quant_method.process_weights_after_loading(layer)
    states, ids, weights = map(torch.from_numpy, call := random_call(hidden=256))
    assert layer.w13_weight.dtype == torch.float8_e4m3fn
    assert error_of(layer(states, StandardTopKOutput(weights, ids, None)), reference(stored, *call)) < 0.02


@pytest.mark.parametrize("gpu_experts", [0, 3])
def test_a_stack_of_all_experts_is_cut_to_the_gpus(models, gpu_experts):
    alone = last_block(models["gpt_oss"], kt_weight_path=None)
    block = last_block(models["gpt_oss"], kt_num_gpu_experts=gpu_experts)
    assert torch.equal(block.experts.w13_weight, alone.experts.w13_weight[:gpu_experts])
    ids, weights = torch.arange(18).reshape(9, 2).int() % 8, torch.full((9, 2), 0.5)
    owner = AutoModelForCausalLM.from_pretrained(models["gpt_oss"]).model.layers[-1].mlp.experts
    expected = owner(STATES, ids.long(), weights)
    assert_same(block.experts(STATES.clone(), StandardTopKOutput(weights, ids, None)), expected)


def four_bit_layer(quantization, gpu_experts, monkeypatch, hidden=256):
    """The runners of these methods cannot be made without a GPU."""
    for method in (modelopt_quant.ModelOptNvFp4FusedMoEMethod, mxfp4.Mxfp4MoEMethod):
        monkeypatch.setattr(method, "create_moe_runner", mock.Mock())
    monkeypatch.setattr(modelopt_quant, "get_moe_runner_backend", lambda: MoeRunnerBackend.MARLIN)
    with get_exec().moe.override(kt_num_gpu_experts=gpu_experts):
        return FusedMoE(8, hidden, 128, layer_id=1, top_k=2, quant_config=quantization, params_dtype=torch.bfloat16)


@pytest.mark.parametrize("gpu_experts", [0, 3])
def test_mxfp4_takes_memory_only_for_the_gpus_experts(monkeypatch, gpu_experts):
    layer = four_bit_layer(mxfp4.Mxfp4Config(is_checkpoint_mxfp4_serialized=True), gpu_experts, monkeypatch)
    stack = torch.arange(8, dtype=torch.uint8).reshape(8, 1, 1).expand(8, 256, 128)
    layer.w13_weight.weight_loader(layer.w13_weight, stack, weight_name="w13_weight", shard_id=None, expert_id=None)
    assert layer.w13_weight[:, 0, 0].tolist() == list(range(gpu_experts))


def test_nvfp4_has_only_the_gpus_experts_and_their_input_scales(monkeypatch):
    quantization = modelopt_quant.ModelOptFp4Config(True, group_size=16, exclude_modules=[], packed_modules_mapping={})
    layer = four_bit_layer(quantization, 3, monkeypatch)
    assert len(layer.w13_weight) == 3
    for expert in range(8):
        layer.weight_loader(layer.w2_input_scale, torch.tensor(0.25), "w2_input_scale", "w2", expert)
    monkeypatch.setattr(layer.quant_method.gpu_method, "process_weights_after_loading", mock.Mock())
    layer.quant_method.wrapper = None  # There are no files for the other experts.
    layer.quant_method.process_weights_after_loading(layer)
    assert layer.w2_input_scale.tolist() == [0.25] * 3


def test_flashinfers_mxfp4_pads_only_its_own_rows_and_shares_no_layer(monkeypatch):
    quantization = mxfp4.Mxfp4Config(is_checkpoint_mxfp4_serialized=True)
    monkeypatch.setattr(
        sys.modules[FusedMoE.__module__], "get_moe_runner_backend", lambda: MoeRunnerBackend.FLASHINFER_MXFP4
    )
    layer = four_bit_layer(quantization, 0, monkeypatch, hidden=192)
    assert (layer.hidden_size, layer.quant_method.wrapper.hidden_size) == (256, 192)

    on_sm100 = mock.Mock(_fi_kernel="trtllm_sm100")
    monkeypatch.setattr(quantization, "get_quant_method", lambda layer, prefix: on_sm100)
    with pytest.raises(ValueError, match="use --moe-runner-backend marlin"):
        four_bit_layer(quantization, 3, monkeypatch)


def test_the_gpus_rows_may_be_padded(models, monkeypatch):
    block = last_block(models["deepseek_v3"], kt_num_gpu_experts=3)
    expected, unpadded = block.forward_normal(STATES.clone()), UnquantizedFusedMoEMethod.apply

    def padding_as_marlin_does(*arguments):
        result = unpadded(*arguments)
        return result._replace(hidden_states=torch.nn.functional.pad(result.hidden_states, (0, 32)))

    monkeypatch.setattr(UnquantizedFusedMoEMethod, "apply", padding_as_marlin_does)
    assert_same(block.forward_normal(STATES.clone()), expected)


def test_a_layer_that_modelopt_excludes_is_taken_unquantized():
    quantization = modelopt_quant.ModelOptFp4Config(
        True, group_size=16, exclude_modules=["mlp*"], packed_modules_mapping={}
    )
    assert experts_layer(quant_config=quantization, prefix="mlp.experts").w13_weight.dtype == torch.float32


def test_new_weights_are_refused_before_any_is_written(models):
    for settings, is_refused in (({}, True), ({"kt_weight_path": None}, False)):
        updater = mock.Mock(get_model=mock.Mock(return_value=last_block(models["qwen3_moe"], **settings)))
        assert ("restart the server" in str(WeightUpdater.load_rejection(updater, "update"))) == is_refused


def test_no_model_is_invited_to_run_tritons_kernels_itself():
    assert not experts_layer().quant_method.runner.runner_backend.is_triton()


def experts_layer(layer_id=1, **changes):
    return FusedMoE(num_experts=8, hidden_size=64, intermediate_size=64, layer_id=layer_id, top_k=2, **changes)


def test_only_rank_0_has_a_backend(models, monkeypatch):
    block = last_block(models["deepseek_v3"])
    routing = block.topk(STATES, block.gate(STATES))
    monkeypatch.setattr("hostmoe.sglang._method.get_parallel", lambda: mock.Mock(tp_rank=1))
    layer = experts_layer()
    layer.quant_method.process_weights_after_loading(layer)
    assert not layer(STATES, routing).any()


def changed_copy(folder, destination, tensors=None, **settings):
    shutil.copytree(folder, destination, dirs_exist_ok=True)
    config = destination / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    save_file(load_file(folder / "model.safetensors") | (tensors or {}), destination / "model.safetensors")
    return destination


@pytest.mark.parametrize(
    ("place", "is_large", "on_cpu"), [("", False, False), ("", True, True), ("cpu", False, True), ("gpu", True, False)]
)
def test_a_drafts_experts_go_to_the_cpu_if_large_or_asked(models, tmp_path, monkeypatch, place, is_large, on_cpu):
    """The model's third layer becomes the head, which SGLang builds with the number 0."""
    expected = last_block(models["deepseek_v3"], kt_weight_path=None).forward_normal(STATES.clone())
    monkeypatch.setenv("HOSTMOE_DRAFT", place)
    if is_large:
        monkeypatch.setattr("hostmoe._drafts.LARGE_BYTES", 1000)
    parts = {"enorm": (64,), "hnorm": (64,), "shared_head.norm": (64,), "eh_proj": (64, 128)}
    head = {f"model.layers.2.{name}.weight": torch.ones(shape) for name, shape in parts.items()}
    folder = changed_copy(models["deepseek_v3"], tmp_path, head, num_hidden_layers=2, num_nextn_predict_layers=1)
    last_block(folder)
    with get_model().override(model_path=str(folder), moe_backends=draft_build_moe_backends(current_moe_backends())):
        config = ModelConfig(str(folder), dtype="float32", is_draft_model=True)
        draft = load_model(model_config=config, load_config=LoadConfig(), device_config=DeviceConfig("cpu"))
    block = draft.model.decoder.mlp
    assert len(block.experts.w13_weight) == (0 if on_cpu else 8)
    assert_same(block.forward_normal(STATES.clone()), expected)


def test_quantizing_at_the_load_reaches_the_experts(models):
    folder = models["qwen3_moe"]
    alone = last_block(folder, kt_weight_path=None)
    routing = alone.topk(STATES, alone.gate(STATES)[0])

    def build(model_config, load_config):
        return experts_layer(quant_config=Fp8Config(), prefix="experts", layer_id=2)

    with get_exec().moe.override(kt_weight_path=str(folder)):
        layer = build_model(build, ModelConfig(str(folder)), LoadConfig())
    layer.quant_method.process_weights_after_loading(layer)
    assert layer.quant_method.wrapper._layer.weight_bytes * 8 // (3 * 8 * 64 * 64) == 8
    assert error_of(layer(STATES.clone(), routing), alone.experts(STATES.clone(), routing).numpy()) < 0.03


def test_a_fault_in_the_last_layers_files_is_refused_before_the_weights(models, tmp_path, monkeypatch):
    monkeypatch.setattr(DefaultModelLoader, "load_weights", lambda *_, **__: pytest.fail("the long wait has begun"))
    extra = {"model.layers.2.mlp.experts.0.down_proj.novel": torch.ones(1)}
    with pytest.raises(hostmoe.Error, match="down_proj.novel"):
        last_block(changed_copy(models["qwen3_moe"], tmp_path, extra))


@pytest.mark.parametrize(
    ("gpu_experts", "name", "value", "bits"),
    [(0, "LAYOUT", "packed", 32), (3, "LAYOUT", "packed", 32), (3, "QUANTIZE", "4", 4.5), (0, "LAYOUT", "", 0)],
)
def test_the_whole_models_size_is_refused_before_the_weights(models, monkeypatch, gpu_experts, name, value, bits):
    monkeypatch.setenv(f"HOSTMOE_{name}", value)
    monkeypatch.setattr(DefaultModelLoader, "load_weights", lambda *_, **__: pytest.fail("the long wait has begun"))
    monkeypatch.setattr(_runtimes, "_check_free_memory", mock.Mock(side_effect=hostmoe.Error(kind="out_of_memory")))
    with pytest.raises(hostmoe.Error, match="raise --kt-num-gpu-experts"):
        last_block(models["qwen3_moe"], kt_num_gpu_experts=gpu_experts)
    _runtimes._check_free_memory.assert_called_once_with(3 * (8 - gpu_experts) * 3 * 64 * 64 * bits / 8)


@pytest.mark.parametrize("place", ["usual", "given"])
def test_with_a_download_dir_the_weights_are_found_where_sglang_finds_them(models, tmp_path, monkeypatch, place):
    folder = cache_model(models["qwen3_moe"], tmp_path / place, "tiny/qwen")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "usual"))
    model = mock.Mock(model_path="tiny/qwen", revision=None)
    assert Build(model, LoadConfig(download_dir=str(tmp_path / "given"))).folder == str(folder)


@pytest.mark.parametrize(
    ("settings", "function"),
    [
        ({}, lambda x: torch.nn.functional.silu(x[:, :64]) * x[:, 64:]),
        ({"gemm1_clamp_limit": 0.5}, lambda x: fused_moe._swiglu_silu_clamp_mul(x, 0.5)),
        (
            {"gemm1_clamp_limit": 0.5, "gemm1_alpha": 1.25},
            lambda x: fused_moe.swiglu_no_interleaved_with_alpha_and_limit(x, 1.25, 0.5),
        ),
    ],
)
def test_an_unknown_architecture_computes_what_its_layer_states(models, tmp_path, settings, function):
    folder = changed_copy(models["qwen3_moe"], tmp_path, model_type="brand_new", architectures=["BrandNew"])
    with get_exec().moe.override(kt_weight_path=str(folder)):
        layer, subclass = experts_layer(**settings), type("OwnLayer", (FusedMoE,), {})(8, 64, 64, layer_id=1, top_k=2)
    layer.quant_method.process_weights_after_loading(layer)
    tensors = load_file(folder / "model.safetensors")
    gate, up, down = (tensors[f"model.layers.1.mlp.experts.3.{name}_proj.weight"] for name in ("gate", "up", "down"))
    routing = StandardTopKOutput(torch.ones(9, 2), torch.tensor([3, -1]).repeat(9, 1), None)
    assert_same(layer(STATES.clone(), routing), function(STATES @ torch.cat([gate, up]).T) @ down.T)
    with pytest.raises(hostmoe.Error, match="HOSTMOE_ACTIVATION"):
        subclass.quant_method.process_weights_after_loading(subclass)


def test_no_tokens_are_sent_after_a_failure_on_a_stream(monkeypatch):
    """The fork's test has a real failure, on the simulated driver."""
    monkeypatch.setattr("hostmoe.sglang._backend.failures._error", None)  # The failure must not outlast this test.
    backend, streamer = experts_layer().quant_method.wrapper._backend, mock.Mock(defer_outputs=False)
    SchedulerOutputStreamer.stream_output(streamer, [], False)
    monkeypatch.setattr(backend, "check_streams", mock.Mock(side_effect=hostmoe.Error("failed on a stream")))
    with pytest.raises(hostmoe.Error, match="failed on a stream"):
        SchedulerOutputStreamer.stream_output(streamer, [], False)
    assert streamer._stream_output_generation.call_count == 1


def test_layers_that_it_cannot_compute_are_refused():
    with pytest.raises(ValueError, match="cannot apply LoRA to experts"):
        FusedMoEWithLoRA(experts_layer(), mock.Mock())
    for changes in ({"activation": "gelu"}, {"no_combine": True, "inplace": False}, {"num_fused_shared_experts": 1}):
        with pytest.raises(ValueError, match="only SiLU experts whose outputs are summed"):
            experts_layer(**changes)
    with get_exec().moe.override(kt_num_gpu_experts=9), pytest.raises(ValueError, match="between 0 and 8"):
        experts_layer()
