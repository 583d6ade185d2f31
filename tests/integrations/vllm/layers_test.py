"""What the plug-in takes from vLLM's loaders, what it leaves to them, and what it refuses."""

import contextlib
import gc
import logging
import os
import re
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import huggingface_hub
import pytest
import torch
import torch.nn.functional as F
from copies import copy_of, int8_copy, quantized_copy, rewrite
from hub_cache import cache_model
from loading import Loaded, configure, expected_mlp, random_states
from safetensors.torch import load_file
from support import error_of, held_bytes, random_call, random_weights, reference
from vllm import envs
from vllm.compilation.backends import set_model_tag
from vllm.compilation.caching import aot_compile_hash_factors
from vllm.config import LoadConfig, set_current_vllm_config
from vllm.model_executor.layers import activation as functions
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.models import qwen3_moe
from vllm.v1.engine.core import EngineCore

import hostmoe
from hostmoe import _drafts, _runtimes
from hostmoe.vllm import _loading, _plugin, _settings
from hostmoe.vllm._method import shared_backend
from hostmoe.vllm._weights import activation_of

TOLERANCE = 1e-2  # Without `precise`, CPUs with BF16 instructions round the inputs of each product.


def vllm_bytes(stack):
    return sum(weights.nbytes for name, weights in stack.named_parameters() if name.startswith("w"))


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3", "gpt_oss"])
def test_hostmoe_alone_holds_the_experts(tiny, family):
    folder, model = tiny[family]
    loaded, states = Loaded(folder), random_states(9)
    assert vllm_bytes(loaded.stack(1)) == 0
    assert error_of(loaded.mlp(1, states), expected_mlp(model, 1, states).numpy()) < TOLERANCE


def test_layers_outside_the_range_stay_with_vllm(tiny, monkeypatch):
    monkeypatch.setenv("HOSTMOE_VLLM_LAYERS", "0-1")
    loaded = Loaded(tiny["deepseek_v3"][0])
    assert vllm_bytes(loaded.stack(1)) == 0
    assert vllm_bytes(loaded.stack(2)) == 3 * 8 * 64 * 32 * 4


@pytest.mark.parametrize(
    ("arguments", "bits"),
    [
        ({"quantization": "fp8"}, 8),
        ({"quantization": "experts_int8"}, 8),
        ({"quantization": "online", "quantization_config": {"moe": "mxfp4"}}, 4),
        ({"quantization": "fp8_per_tensor", "quantization_config": {"ignore": ["re:.*experts$"]}}, 0),
    ],
)
def test_quantizing_at_the_load_reaches_the_experts(tiny, monkeypatch, arguments, bits):
    # vLLM has FP8 kernels for the other modules only on CPUs with AMX.
    monkeypatch.setattr(linear, "resolve_quant_method", lambda *_, **__: linear.UnquantizedLinearMethod())
    folder, model = tiny["qwen3_moe"]
    loaded, states = Loaded(folder, dtype="bfloat16", **arguments), random_states(9).bfloat16()
    assert loaded.stack(1).quant_method.host_layer.weight_bytes * 8 // (3 * 8 * 64 * 32) == (bits or 32)
    expected = expected_mlp(model, 1, states.float()).numpy()
    assert error_of(loaded.mlp(1, states).float(), expected) < (0.25 if bits == 4 else 0.03)


@pytest.mark.parametrize(
    ("name", "value", "bits"), [("layout", "in_place", 0), ("quantize", "8", 8.5), ("kernels", "onednn", 32)]
)
def test_variables_reach_the_layers_and_the_start_up_line(tiny, monkeypatch, name, value, bits):
    monkeypatch.setenv(f"HOSTMOE_{name.upper()}", value)
    folder, model = tiny["qwen3_moe"]
    with mock.patch.object(logging.getLogger("vllm.hostmoe"), "info") as write:
        loaded, states = Loaded(folder), random_states(9)
    gc.collect()
    assert re.search(f"hostmoe holds the experts of 2 layers .* worker.*{name}={value}", write.call_args.args[0])
    assert loaded.stack(1).quant_method.host_layer.weight_bytes == held_bytes(8 * 3 * 64 * 32, bits)
    assert error_of(loaded.mlp(1, states), expected_mlp(model, 1, states).numpy()) < 0.03


def test_a_model_from_the_hub_is_found_in_its_cache(tiny, tmp_path, monkeypatch):
    folder = cache_model(tiny["qwen3_moe"][0], tmp_path, "tiny/qwen")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    model = SimpleNamespace(model="tiny/qwen", revision=None)
    load = _loading.Load(DefaultModelLoader(LoadConfig(download_dir=str(tmp_path), load_format="hf")), None, model)
    assert load.checkpoint.files[0].parent == folder


def with_head(tiny, destination):
    """A DeepSeek of two layers, whose third has become the head that drafts tokens."""
    parts = {name: torch.ones(64) for name in ("enorm", "hnorm", "shared_head.norm")}
    parts |= {name: torch.ones(64, 64) for name in ("embed_tokens", "shared_head.head")}
    parts["eh_proj"] = torch.ones(64, 128)
    folder = copy_of(tiny["deepseek_v3"][0], destination, num_hidden_layers=2, num_nextn_predict_layers=1)
    return rewrite(folder, lambda tensors: tensors | {f"model.layers.2.{n}.weight": each for n, each in parts.items()})


@pytest.mark.parametrize(
    ("place", "is_large", "on_cpu"), [("", False, False), ("", True, True), ("cpu", False, True), ("gpu", True, False)]
)
def test_a_drafts_experts_go_to_the_cpu_if_large_or_asked(tiny, tmp_path, monkeypatch, place, is_large, on_cpu):
    monkeypatch.setenv("HOSTMOE_DRAFT", place)
    if is_large:
        monkeypatch.setattr(_drafts, "LARGE_BYTES", 1000)
    loaded = Loaded(with_head(tiny, tmp_path), speculative_config={"method": "mtp", "num_speculative_tokens": 1})
    with set_current_vllm_config(loaded.config), set_model_tag("eagle_head"):
        draft = get_model(vllm_config=loaded.config, model_config=loaded.config.speculative_config.draft_model_config)
    mlp, states = draft.model.layers["2"].mtp_block.mlp, random_states(9)
    assert (vllm_bytes(mlp.experts.routed_experts) == 0) == on_cpu
    with loaded.running():
        assert error_of(mlp(states.clone()), expected_mlp(tiny["deepseek_v3"][1], 2, states).numpy()) < TOLERANCE


def test_a_loader_that_wants_every_parameter_filled_is_satisfied(tiny, monkeypatch):
    """Mistral Large 4's and Hy V4 Flash's are such, and run only on a GPU."""
    usual = qwen3_moe.Qwen3MoeForCausalLM.load_weights

    def strict(self, weights):
        loaded = usual(self, weights)
        assert {name for name, _ in self.named_parameters()} <= loaded
        return loaded

    monkeypatch.setattr(qwen3_moe.Qwen3MoeForCausalLM, "load_weights", strict)
    monkeypatch.setattr(_loading, "STRICT_ARCHITECTURES", ("Qwen3MoeFor",))
    monkeypatch.setenv("HOSTMOE_VLLM_LAYERS", "1")
    folder, model = tiny["qwen3_moe"]
    loaded, states = Loaded(folder), random_states(9)
    for number in (0, 1):
        assert error_of(loaded.mlp(number, states), expected_mlp(model, number, states).numpy()) < TOLERANCE


@pytest.mark.usefixtures("before_the_weights")
def test_a_layer_that_picks_its_own_method_is_refused(tiny, monkeypatch):
    class OwnExperts(RoutedExperts):
        def _get_quant_method(self, prefix, quant_config, moe_config):
            return UnquantizedFusedMoEMethod(moe_config)

    monkeypatch.setattr("vllm.model_executor.layers.fused_moe.layer.RoutedExperts", OwnExperts)
    with pytest.raises(hostmoe.Error, match="layers.0.mlp.experts, which is a OwnExperts"):
        Loaded(tiny["qwen3_moe"][0])


@pytest.mark.usefixtures("before_the_weights")
def test_a_model_with_its_own_code_for_experts_is_refused(tiny, monkeypatch):
    monkeypatch.setattr("vllm.model_executor.model_loader.base_loader.initialize_model", lambda **_: torch.nn.Module())
    with pytest.raises(hostmoe.Error, match="Qwen3MoeForCausalLM, which has its own code for experts"):
        Loaded(tiny["qwen3_moe"][0])


@pytest.mark.usefixtures("before_the_weights")
def test_a_fault_in_the_last_layers_files_is_refused(tiny, tmp_path):
    extra = {"model.layers.1.mlp.experts.0.down_proj.novel": torch.ones(1)}
    with pytest.raises(hostmoe.Error, match="down_proj.novel"):
        Loaded(rewrite(copy_of(tiny["qwen3_moe"][0], tmp_path), lambda tensors: tensors | extra))


@pytest.mark.usefixtures("before_the_weights")
@pytest.mark.parametrize(
    ("name", "value", "layers", "bits"),
    [("VLLM_LAYERS", "", 2, 32), ("VLLM_LAYERS", "1", 1, 32), ("QUANTIZE", "4", 2, 4.5), ("LAYOUT", "auto", 2, 0)],
)
def test_the_whole_models_size_is_refused_before_the_weights(tiny, monkeypatch, name, value, layers, bits):
    monkeypatch.setenv("HOSTMOE_LAYOUT", "packed")
    monkeypatch.setenv(f"HOSTMOE_{name}", value)
    monkeypatch.setattr(_runtimes, "_check_free_memory", mock.Mock(side_effect=hostmoe.Error(kind="out_of_memory")))
    with pytest.raises(hostmoe.Error, match="name fewer layers"):
        Loaded(tiny["qwen3_moe"][0])
    _runtimes._check_free_memory.assert_called_once_with(layers * 8 * 3 * 64 * 32 * bits / 8)


def test_a_sleep_that_drops_the_weights_is_refused_before_anything_stops(tiny):
    configure(tiny["qwen3_moe"][0])
    engine = mock.Mock(**{"pause_scheduler.return_value": None})
    engine._checkpoint_state = getattr(getattr(sys.modules[EngineCore.__module__], "CheckpointState", 0), "RUNNING", 0)
    with pytest.raises(hostmoe.Error, match="use level 1"):
        EngineCore.sleep(engine, 2)
    assert engine.mock_calls == []
    EngineCore.sleep(engine, 1)
    engine.model_executor.sleep.assert_called_once_with(1)


@pytest.mark.parametrize(("given", "seconds"), [(None, 3600), ("77", 77)])
def test_a_step_may_take_an_hour_unless_told_otherwise(tiny, monkeypatch, given, seconds):
    name = "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS"
    monkeypatch.setenv(name, given) if given else monkeypatch.delenv(name, raising=False)
    configure(tiny["qwen3_moe"][0])
    assert getattr(envs, name) == seconds


def test_a_range_without_experts_is_reported(tiny, monkeypatch, caplog):
    monkeypatch.setenv("HOSTMOE_VLLM_LAYERS", "0")
    Loaded(tiny["deepseek_v3"][0])
    assert "hostmoe holds nothing" in caplog.text


def test_a_gpus_backend_leaves_it_a_core_and_is_watched(monkeypatch, tmp_path):
    with hostmoe.Backend() as backend:
        cores = len(backend.info().cpus)
    monkeypatch.setenv("HOSTMOE_WATCH", str(tmp_path))
    with shared_backend.__wrapped__(gpus=1) as backend:
        assert len(backend.info().cpus) == max(cores - 1, 1)
        assert [pipe.name for pipe in tmp_path.glob("counters-*")] == [f"counters-{os.getpid()}.json"]


def check_quantized_experts(loaded, values, tolerance):
    names = "model.layers.1.mlp.experts.{}.{}_proj.weight"
    weights = [torch.stack([values[names.format(e, part)] for e in range(8)]) for part in ("gate", "up", "down")]
    call = random_call(experts=8)
    states, ids, router_weights = map(torch.tensor, call)
    with loaded.running():
        output = loaded.stack(1).forward_modular(states, router_weights, ids.int())
    assert vllm_bytes(loaded.stack(1)) == 0
    assert error_of(output, reference([each.numpy() for each in weights], *call)) < tolerance


def test_attention_keeps_its_quantization(tiny, tmp_path, monkeypatch):
    values = int8_copy(tiny["qwen3_moe"][0], tmp_path, r"_proj\.weight$", ["lm_head", "re:.*mlp.gate$"])
    loaded = Loaded(tmp_path)
    check_quantized_experts(loaded, values, 3e-2)  # The inputs are rounded to 8 bits.
    monkeypatch.setenv("HOSTMOE_PRECISE", "1")
    check_quantized_experts(Loaded(tmp_path), values, 1e-5)
    assert "Int8" in type(loaded.layers[1].self_attn.o_proj.scheme).__name__


def test_deepseeks_loader_passes_over_fp8_experts(tiny, tmp_path):
    def to_fp8(weights):
        scale = weights.abs().max().reshape(1, 1) / 448
        codes = (weights / scale).to(torch.float8_e4m3fn)
        return {"": codes, "_scale_inv": scale}, codes.float() * scale

    folder = tiny["deepseek_v3"][0]
    modules = {name.removesuffix(".weight") for name in load_file(folder / "model.safetensors")}
    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    # vLLM has FP8 kernels for the other modules only on CPUs with AMX.
    config["ignored_layers"] = [name for name in modules if ".experts." not in name]
    values = quantized_copy(folder, tmp_path, r"\.experts\.", to_fp8, config)
    check_quantized_experts(Loaded(tmp_path, dtype="bfloat16"), values, TOLERANCE)


def side_by_side(function, *arguments):
    return lambda gate, up: function(*arguments).forward_native(torch.cat([gate, up], -1))


def alternating(gate, up):
    return functions.SwigluOAIAndMul().forward_native(torch.stack([gate, up], -1).flatten(-2))


@pytest.mark.parametrize(
    ("name", "settings", "function"),
    [
        ("silu", {}, side_by_side(functions.SiluAndMul)),
        ("silu", {"swiglu_limit": 2.0}, side_by_side(functions.SiluAndMulWithClamp, 2.0)),
        ("gelu", {}, side_by_side(functions.GeluAndMul)),
        ("gelu_tanh", {}, side_by_side(functions.GeluAndMul, "tanh")),
        ("swigluoai", {}, alternating),
        (
            "swigluoai_uninterleave",
            {"swiglu_limit": 2.0, "swiglu_alpha": 1.25, "swiglu_beta": 1.0},
            side_by_side(functions.SiluAndMulWithClamp, 2.0, 1.25, 1.0),
        ),
        ("swiglustep", {}, side_by_side(functions.SwigluStepAndMul)),
        ("situ", {"activation_situ_beta": 2.0}, side_by_side(functions.SituAndMul, 2.0)),
        (
            "situ",
            {"activation_situ_beta": 2.0, "activation_situ_linear_beta": 3.0},
            side_by_side(functions.SituAndMul, 2.0, 3.0),
        ),
        ("silu_no_mul", {}, lambda gate, up: F.silu(up)),
        ("gelu_no_mul", {}, lambda gate, up: F.gelu(up)),
        ("gelu_tanh_no_mul", {}, lambda gate, up: F.gelu(up, approximate="tanh")),
        ("relu2_no_mul", {}, lambda gate, up: F.relu(up) ** 2),
    ],
)
def test_activations_are_vllms(tiny, name, settings, function):
    unset = dict.fromkeys(["swiglu_limit", "swiglu_alpha", "swiglu_beta", "activation_situ_linear_beta"])
    moe = SimpleNamespace(activation=MoEActivation(name), **unset | settings)
    gate, up, down = weights = [matrix * 4 for matrix in random_weights()]  # Products must reach the limit of 7.
    experts = hostmoe.Experts(gate if moe.activation.is_gated else None, up, down, activation=activation_of(moe))
    call = random_call()
    with set_current_vllm_config(configure(tiny["qwen3_moe"][0])):
        expected = reference(weights, *call, lambda gate, up: function(torch.tensor(gate), torch.tensor(up)).numpy())
    with hostmoe.Backend() as backend:
        assert error_of(backend.load(experts, precise=True).forward(*call), expected) < 1e-5


def test_numa_binding_is_off_unless_asked_for(tiny, caplog):
    folder = tiny["qwen3_moe"][0]
    assert configure(folder).parallel_config.numa_bind is False
    assert configure(folder, numa_bind=True).parallel_config.numa_bind
    assert "confines hostmoe" in caplog.text


def test_each_choice_of_layers_is_compiled_apart(tiny, monkeypatch):
    all_layers = aot_compile_hash_factors(configure(tiny["qwen3_moe"][0]))
    assert aot_compile_hash_factors(configure(tiny["qwen3_moe"][0])) == all_layers
    monkeypatch.setenv("HOSTMOE_VLLM_LAYERS", "1")
    assert aot_compile_hash_factors(configure(tiny["qwen3_moe"][0])) != all_layers


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ({"enable_expert_parallel": True}, "leave out --enable-expert-parallel"),
        ({"data_parallel_size": 2}, "data parallelism: use --tensor-parallel-size"),
        ({"pipeline_parallel_size": 2}, "pipeline parallelism: use --tensor-parallel-size"),
        ({"load_format": "dummy"}, "--load-format dummy: serve a model's safetensors"),
        ({"weight_transfer_config": {"backend": "nccl"}}, "leave out --weight-transfer-config"),
    ],
)
def test_settings_are_refused_before_anything_starts(tiny, arguments, advice):
    with pytest.raises(hostmoe.Error, match=advice):
        configure(tiny["qwen3_moe"][0], **arguments)


@pytest.mark.parametrize(
    ("layers", "message"), [("1-0", "must be a list"), ("all", "must be a list"), ("0-2", "model's are 0 to 1")]
)
def test_a_bad_range_is_refused(tiny, monkeypatch, layers, message):
    monkeypatch.setenv("HOSTMOE_VLLM_LAYERS", layers)
    with pytest.raises(hostmoe.Error, match=message):
        configure(tiny["qwen3_moe"][0])


@pytest.mark.parametrize(
    ("architecture", "quantization", "ranks", "advice"),
    [
        ("InklingForCausalLM", None, 1, "Inkling.*use hostmoe.transformers"),
        ("GptOssForCausalLM", "quark", 1, "serve the original checkpoint"),
        ("GptOssForCausalLM", "mxfp4", 1, None),
        ("FlintForCausalLM", None, 1, "use --tensor-parallel-size 2"),
        ("FlintForCausalLM", None, 2, None),
    ],
)
def test_models_that_handle_the_experts_themselves_are_refused(monkeypatch, architecture, quantization, ranks, advice):
    sm100 = SimpleNamespace(is_cuda=lambda: True, is_device_capability_family=lambda family: family == 100)
    monkeypatch.setattr(_settings, "current_platform", sm100)
    config = SimpleNamespace(
        model_config=SimpleNamespace(architecture=architecture, quantization=quantization),
        parallel_config=SimpleNamespace(tensor_parallel_size=ranks),
    )
    with pytest.raises(hostmoe.Error, match=advice) if advice else contextlib.nullcontext():
        _settings.check_model(config)


def test_attention_stays_a_break_in_graphs_that_vllm_turns_on_later():
    program = """
import os
from hostmoe.vllm._plugin import register
register()
assert "VLLM_USE_BREAKABLE_CUDAGRAPH" not in os.environ
os.environ["VLLM_USE_BREAKABLE_CUDAGRAPH"] = "1"
from vllm.model_executor.layers.attention import attention, mla_attention
for function in (attention.unified_attention_with_output, mla_attention.unified_mla_attention_with_output):
    assert function.__code__.co_filename.endswith("breakable_cudagraph.py")
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_lora_on_the_experts_is_refused(tiny):
    with pytest.raises(hostmoe.Error, match="merge the adapter"):
        Loaded(tiny["qwen3_moe"][0], enable_lora=True)


@pytest.fixture
def before_the_weights(monkeypatch):
    monkeypatch.setattr(DefaultModelLoader, "load_weights", lambda *_: pytest.fail("the long wait has begun"))


@pytest.mark.usefixtures("before_the_weights")
def test_a_model_that_differs_from_its_files_is_refused(tiny):
    with pytest.raises(hostmoe.Error, match=r"\(8, 64, 32\), but the model's are \(8, 64, 16\)"):
        Loaded(tiny["qwen3_moe"][0], hf_overrides={"moe_intermediate_size": 16})


def test_an_unknown_architecture_takes_vllms_activation(tiny, tmp_path, caplog):
    folder, model = tiny["qwen3_moe"]
    loaded = Loaded(
        copy_of(folder, tmp_path, model_type="newcomer", architectures=["Newcomer"]), hf_config_path=str(folder)
    )
    states = random_states(4)
    assert "does not know this architecture" in caplog.text
    assert error_of(loaded.mlp(1, states), expected_mlp(model, 1, states).numpy()) < TOLERANCE


def test_new_weights_are_not_dropped_silently(tiny):
    folder = tiny["qwen3_moe"][0]
    loaded = Loaded(folder)
    with pytest.raises(hostmoe.Error, match="loaded again"):
        loaded.model.load_weights(load_file(folder / "model.safetensors").items())


def test_a_hook_that_has_moved_is_named(monkeypatch):
    monkeypatch.setattr(RoutedExperts, "_get_quant_method", lambda self, prefix: None)
    with pytest.raises(hostmoe.Error, match=r"_get_quant_method has other parameters\. Install vLLM 0\.32\.0"):
        _plugin.check_hooks()
    monkeypatch.delattr(RoutedExperts, "_get_quant_method")
    with pytest.raises(hostmoe.Error, match="_get_quant_method is missing"):
        _plugin.check_hooks()
