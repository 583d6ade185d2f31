"""With HOSTMOE_GGUF the experts come from that file, and all other weights from the safetensors."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import gguf
import huggingface_hub
import numpy as np
import pytest
import torch
from copies import copy_of, rewrite
from engine import run_jobs, tiny_job
from hub_cache import cache_model
from layers_test import TOLERANCE, vllm_bytes, with_head
from loading import Loaded, configure, expected_mlp, random_states
from mistral_test import write_as_mistral_large_3
from safetensors.torch import load_file, save_file
from support import error_of, held_bytes, write_gguf
from tiny_models import experts_of, tiny_model
from vllm.compilation.backends import set_model_tag
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers import linear
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

import hostmoe
from hostmoe import _hub

FLOATS = gguf.GGMLQuantizationType.F32


def stacks_of(model):
    """Gate, up and down, by the layer's number."""
    return {
        int(re.search(r"layers\.(\d+)", name)[1]): [
            each.detach().numpy() for each in (*module.gate_up_proj.chunk(2, 1), module.down_proj)
        ]
        for name, module in experts_of(model).items()
    }


@pytest.fixture
def use_gguf(tmp_path, monkeypatch):
    def write(stacks, architecture="qwen3moe", kind=FLOATS, extra=None):
        write_gguf(tmp_path / "experts.gguf", stacks, architecture, kind, extra)
        monkeypatch.setenv("HOSTMOE_GGUF", str(tmp_path / "experts.gguf"))

    return write


def split_into_shards(folder, absent=(), stem="model"):
    """Each layer's experts get a shard, but for one tensor that stays with the other weights, as in real models."""
    tensors, shards = load_file(folder / f"{stem}.safetensors"), {}
    (folder / f"{stem}.safetensors").unlink()
    for name in tensors:
        layer = re.search(r"layers\.(\d+)\.(?:mlp\.)?experts\.(?!0\.(up_proj|w3))", name)
        shards[name] = f"{stem}-{layer[1] if layer else 'dense'}.safetensors"
    assert {f"{stem}-{layer}.safetensors" for layer in absent} <= set(shards.values())
    for shard in set(shards.values()) - {f"{stem}-{layer}.safetensors" for layer in absent}:
        save_file({name: each for name, each in tensors.items() if shards[name] == shard}, folder / shard)
    (folder / f"{stem}.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    return folder


def assert_computes(loaded, model, *numbers):
    states = random_states(9)
    for number in numbers:
        assert error_of(loaded.mlp(number, states), expected_mlp(model, number, states).numpy()) < TOLERANCE


def test_greedy_tokens_are_stocks_for_the_files_experts(tiny, tmp_path):
    """One model has zeros for experts, and the other is named by its repository and lacks their shards."""

    def with_zeros(tensors):
        return {name: each * 0 if ".experts." in name else each for name, each in tensors.items()}

    folder, model = tiny["qwen3_moe"]
    write_gguf(tmp_path / "experts.gguf", stacks_of(model), kind=FLOATS)
    zeros = rewrite(copy_of(folder, tmp_path / "zeros"), with_zeros)
    snapshot = cache_model(split_into_shards(copy_of(folder, tmp_path / "split")), tmp_path / "hub", "tiny/qwen")
    for layer in (0, 1):
        (snapshot / f"model-{layer}.safetensors").unlink()
    settings = {"HOSTMOE_VLLM": "1", "HOSTMOE_GGUF": str(tmp_path), "HOSTMOE_PRECISE": "1"}
    settings |= {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    with ThreadPoolExecutor() as pool:
        jobs = {"whole": tiny_job(folder, 16), "zeros": tiny_job(zeros, 16)}
        stock = pool.submit(run_jobs, tmp_path / "stock.json", jobs)
        jobs = {"zeros": tiny_job(zeros, 16), "hub": tiny_job("tiny/qwen", 16)}
        ours = pool.submit(run_jobs, tmp_path / "ours.json", jobs, **settings)
    expected = stock.result()["whole"]
    assert stock.result()["zeros"]["tokens"] != expected["tokens"]
    for result in ours.result().values():
        assert not any(result["vllm_bytes"])
        assert result["tokens"] == expected["tokens"]
        np.testing.assert_allclose(result["log_probabilities"], expected["log_probabilities"], atol=1e-3)


def test_only_shards_with_other_weights_are_fetched(tiny, tmp_path, use_gguf, monkeypatch):
    folder, model = tiny["qwen3_moe"]
    use_gguf(stacks_of(model))
    cache_model(split_into_shards(copy_of(folder, tmp_path / "split")), tmp_path / "hub", "tiny/qwen")
    config = configure(folder, download_dir=str(tmp_path / "hub"), load_format="safetensors")
    config.model_config.model = "tiny/qwen"  # Offline, vLLM would have replaced the name with the folder's.
    monkeypatch.setattr("loading.configure", lambda folder: config)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(_hub, "hf_hub_download", mock.Mock(wraps=_hub.hf_hub_download))
    assert_computes(Loaded("tiny/qwen"), model, 0, 1)
    fetched = [call.args[1] for call in _hub.hf_hub_download.call_args_list]
    assert fetched == ["model.safetensors.index.json", "model-dense.safetensors"]


def test_a_missing_shard_with_other_weights_is_named(tiny, tmp_path, use_gguf):
    folder, model = tiny["qwen3_moe"]
    use_gguf(stacks_of(model))
    with pytest.raises(hostmoe.Error, match="model-dense.safetensors is missing, and holds more than experts"):
        Loaded(split_into_shards(copy_of(folder, tmp_path / "model"), absent=["dense"]))


def test_mistrals_shards_of_experts_are_not_needed(tiny, tmp_path, use_gguf):
    folder, model = tiny["deepseek_v3"]
    write_as_mistral_large_3(folder, model.config, tmp_path)
    expected = Loaded(tmp_path).mlp(2, random_states(9)).numpy()
    use_gguf(stacks_of(model), "deepseek2")
    loaded = Loaded(split_into_shards(tmp_path, absent=[1, 2], stem="consolidated"))
    assert error_of(loaded.mlp(2, random_states(9)), expected) < TOLERANCE


def test_layers_that_stay_with_vllm_read_their_shards(tiny, tmp_path, use_gguf, monkeypatch):
    folder, model = tiny["qwen3_moe"]
    use_gguf(stacks_of(model))
    monkeypatch.setenv("HOSTMOE_VLLM_LAYERS", "0")
    loaded = Loaded(split_into_shards(copy_of(folder, tmp_path / "model")))
    assert vllm_bytes(loaded.stack(0)) == 0 < vllm_bytes(loaded.stack(1))
    assert_computes(loaded, model, 0, 1)


@pytest.mark.parametrize("place", ["cpu", "gpu"])
def test_a_head_reads_only_its_own_shard(tiny, tmp_path, use_gguf, monkeypatch, place):
    model = tiny["deepseek_v3"][1]
    stacks = stacks_of(model)
    use_gguf(stacks | {2: [each * 0 for each in stacks[2]]}, "deepseek2")
    monkeypatch.setenv("HOSTMOE_DRAFT", place)
    folder = split_into_shards(with_head(tiny, tmp_path / "model"), absent=[1])
    loaded = Loaded(folder, speculative_config={"method": "mtp", "num_speculative_tokens": 1})
    with set_current_vllm_config(loaded.config), set_model_tag("eagle_head"):
        draft = get_model(vllm_config=loaded.config, model_config=loaded.config.speculative_config.draft_model_config)
    mlp, states = draft.model.layers["2"].mtp_block.mlp, random_states(9)
    assert (vllm_bytes(mlp.experts.routed_experts) == 0) == (place == "cpu")
    with loaded.running():
        assert error_of(mlp(states.clone()), expected_mlp(model, 2, states).numpy()) < TOLERANCE
    (folder / "model-2.safetensors").unlink()
    assert_computes(Loaded(folder), model, 1)


@pytest.mark.parametrize("has_scales", [True, False])
def test_gemmas_scale_of_each_expert_is_applied_once(tmp_path, use_gguf, has_scales):
    model = tiny_model("gemma4", head_dim=32, global_head_dim=32, hidden_size_per_layer_input=0)
    layers, states = model.model.layers, random_states(9)
    scales = {
        f"blk.{number}.ffn_down_exps.scale": layer.router.per_expert_scale.data.uniform_(2, 4).numpy()
        for number, layer in enumerate(layers)
    }
    model.save_pretrained(tmp_path / "model")
    use_gguf(stacks_of(model), "gemma4", extra=scales if has_scales else None)
    loaded = Loaded(tmp_path / "model")
    for ours, layer in zip(loaded.layers, layers, strict=True):
        with loaded.running():
            _, weights, ids = layer.router(states)
            expected = layer.experts(states, ids, weights).numpy()
            assert error_of(ours.experts(states.clone(), ours.router(states)), expected) < TOLERANCE


def test_quantizing_at_the_load_leaves_the_files_formats(tiny, use_gguf, monkeypatch):
    # vLLM has FP8 kernels for the other modules only on CPUs with AMX.
    monkeypatch.setattr(linear, "resolve_quant_method", lambda *_, **__: linear.UnquantizedLinearMethod())
    monkeypatch.setenv("HOSTMOE_LAYOUT", "packed")
    folder, model = tiny["qwen3_moe"]
    use_gguf(stacks_of(model))
    loaded = Loaded(folder, dtype="bfloat16", quantization="fp8")
    assert loaded.stack(1).quant_method.host_layer.weight_bytes == held_bytes(8 * 3 * 64 * 32, 32)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent.gguf", "HOSTMOE_GGUF names .*absent.gguf, which does not exist"),
        ("empty", "holds 0 GGUF models: name one file in HOSTMOE_GGUF"),
        ("two", "holds 2 GGUF models: name one file in HOSTMOE_GGUF"),
        ("model.safetensors", "which is no GGUF file"),
        ("text.gguf", "HOSTMOE_GGUF: .*text.gguf"),
        ("dense.gguf", "holds no experts"),
        ("deeper.gguf", "is of another model: it has experts in layer 3"),
    ],
)
def test_a_wrong_file_is_refused_with_the_arguments(tiny, tmp_path, monkeypatch, name, message):
    folder, model = tiny["qwen3_moe"]
    copy_of(folder, tmp_path)
    (tmp_path / "empty").mkdir()
    (tmp_path / "two").mkdir()
    for file, layers in (("two/a", 2), ("two/b", 2), ("dense", 0), ("deeper", 4)):
        write_gguf(tmp_path / f"{file}.gguf", dict.fromkeys(range(layers), stacks_of(model)[0]))
    (tmp_path / "text.gguf").write_text("This is what a failed download may leave.")
    monkeypatch.setenv("HOSTMOE_GGUF", str(tmp_path / name))
    with pytest.raises(hostmoe.Error, match=message):
        configure(folder)


def zeros(experts=8, intermediate=32):
    return [np.zeros(shape, "f") for shape in [(experts, intermediate, 64)] * 2 + [(experts, 64, intermediate)]]


@pytest.mark.parametrize(
    ("stacks", "extra", "message"),
    [
        ({1: zeros(), 2: zeros(experts=4)}, None, r"layer 2 of .*experts.gguf.*\(4, 64, 32\), but the model's"),
        ({1: zeros(intermediate=16), 2: zeros()}, None, r"\(8, 64, 16\), but the model's are \(8, 64, 32\)"),
        ({1: zeros()}, None, "experts.gguf.*layer 2"),
        ({0: zeros(), 1: zeros(), 2: zeros()}, None, "it has experts in layer 0, where this one has none"),
        ({1: zeros(), 2: zeros()}, {"blk.1.ffn_gate_inp.per_expert_scale": np.ones(8, "f")}, "scales of a router"),
    ],
    ids=["fewer_experts", "narrower", "fewer_layers", "dense_layer", "router_scales"],
)
def test_another_models_experts_are_refused_before_the_weights(tiny, use_gguf, monkeypatch, stacks, extra, message):
    monkeypatch.setattr(DefaultModelLoader, "_prepare_weights", lambda *_, **__: pytest.fail("the download has begun"))
    use_gguf(stacks, "deepseek2", extra=extra)
    with pytest.raises(hostmoe.Error, match=message):
        Loaded(tiny["deepseek_v3"][0])


def test_weights_that_awq_has_scaled_are_refused(tiny, tmp_path, use_gguf):
    folder, model = tiny["qwen3_moe"]
    use_gguf(stacks_of(model))
    awq = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"}
    with pytest.raises(hostmoe.Error, match="changed by AWQ"):
        configure(copy_of(folder, tmp_path / "model", quantization_config=awq), dtype=torch.bfloat16)
