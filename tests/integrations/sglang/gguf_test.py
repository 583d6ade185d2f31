"""With HOSTMOE_GGUF or --kt-weight-path the experts come from a GGUF file, and all else from the safetensors."""

import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import gguf
import huggingface_hub
import numpy as np
import pytest
import torch
from hub_cache import cache_model
from layer_test import STATES, assert_same, changed_copy, last_block
from safetensors.torch import load_file, save_file
from server import PROMPTS, SGLANG_SERVE, serving
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed.bootstrap import init_parallel_runtime
from sglang.srt.distributed.parallel_state import destroy_distributed_environment, destroy_model_parallel
from sglang.srt.layers.moe.utils import current_moe_backends, draft_build_moe_backends
from sglang.srt.model_loader import get_model as load_model
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.runtime_context import SpawnRanks, get_exec, get_model, publish, reset_context
from support import write_gguf
from transformers import Qwen3MoeConfig

import hostmoe
from hostmoe import _gguf, _hub

FLOATS = gguf.GGMLQuantizationType.F32


@pytest.fixture(scope="module", autouse=True)
def scheduler(resolved, models, tmp_path_factory):
    """Makes this process a scheduler, and afterwards lets another file's tests do the same."""
    store = (tmp_path_factory.mktemp("scheduler") / "store").as_uri()
    with mock.patch.dict(os.environ, SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE=store):
        server_args = resolved(models["deepseek_v3"])
        publish(server_args, role="scheduler", ranks=SpawnRanks(world_rank=0, gpu_id=0))
        init_parallel_runtime(server_args=server_args, device="cpu", dist_port=0)
    with torch.no_grad():
        yield
    destroy_model_parallel()
    destroy_distributed_environment()
    reset_context()


def stacks_of(folder):
    """Gate, up and down, by the layer's number."""
    tensors, name = load_file(folder / "model.safetensors"), "model.layers.{}.mlp.experts.{}.{}_proj.weight"
    return {
        layer: [np.stack([tensors[name.format(layer, e, part)] for e in range(8)]) for part in ("gate", "up", "down")]
        for layer in range(3)
        if name.format(layer, 0, "up") in tensors
    }


def gguf_of(stacks, folder, architecture="qwen3moe", extra=None):
    write_gguf(folder / "experts.gguf", stacks, architecture, FLOATS, extra)
    return str(folder / "experts.gguf")


def sharded_copy(folder, destination, absent=()):
    """Each layer's experts get a shard, but for one tensor that stays with the other weights, as in real models."""
    shutil.copytree(folder, destination, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors, shards = load_file(folder / "model.safetensors"), {}
    for name in tensors:
        layer = re.search(r"layers\.(\d+)\.mlp\.experts\.(?!0\.up_proj)", name)
        shards[name] = f"model-{layer[1] if layer else 'dense'}.safetensors"
    for shard in set(shards.values()):
        save_file({name: each for name, each in tensors.items() if shards[name] == shard}, destination / shard)
    for part in absent:
        (destination / f"model-{part}.safetensors").unlink()
    (destination / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    return destination


def output_of(block):
    return block.forward_normal(STATES.clone())


def test_a_repository_without_its_experts_shards_gives_stocks_greedy_tokens(models, tmp_path):
    folder = models["qwen3_moe"]
    path = gguf_of(stacks_of(folder), tmp_path)
    snapshot = cache_model(sharded_copy(folder, tmp_path / "model"), tmp_path / "hub", "tiny/qwen")
    for layer in range(3):
        (snapshot / f"model-{layer}.safetensors").unlink()

    def generate(name, model, **variables):
        (tmp_path / name).mkdir()
        with serving(tmp_path / name, SGLANG_SERVE, model, HF_HUB_CACHE=str(tmp_path / "hub"), **variables) as server:
            return server.generate(PROMPTS, 24)

    with ThreadPoolExecutor() as pool:
        stock = pool.submit(generate, "stock", folder)
        ours = pool.submit(generate, "ours", "tiny/qwen", HOSTMOE_SGLANG="1", HOSTMOE_GGUF=path)
    (expected_tokens, expected_scores), (tokens, scores) = stock.result(), ours.result()
    assert len(np.unique(expected_tokens)) > 24  # A model that repeats itself would show little.
    assert tokens == expected_tokens
    np.testing.assert_allclose(scores, expected_scores, atol=1e-3)


def test_the_files_experts_replace_those_of_the_safetensors(models, tmp_path):
    folder = models["deepseek_v3"]
    zeros = {name: each * 0 for name, each in load_file(folder / "model.safetensors").items() if ".experts." in name}
    other, path = changed_copy(folder, tmp_path / "zeros", zeros), gguf_of(stacks_of(folder), tmp_path, "deepseek2")
    expected = output_of(last_block(folder, kt_weight_path=None))
    assert not torch.allclose(output_of(last_block(other)), expected, atol=0.1)
    assert_same(output_of(last_block(other, kt_weight_path=path)), expected)


@pytest.mark.parametrize(("gpu_experts", "absent"), [(0, [1, 2]), (3, [])])
def test_the_experts_shards_are_needed_only_for_the_gpu(models, tmp_path, gpu_experts, absent):
    folder = models["deepseek_v3"]
    gguf_of(stacks_of(folder), tmp_path, "deepseek2")
    expected = output_of(last_block(folder, kt_weight_path=None))
    sharded = sharded_copy(folder, tmp_path / "model", absent)
    assert_same(output_of(last_block(sharded, kt_weight_path=str(tmp_path), kt_num_gpu_experts=gpu_experts)), expected)


def test_a_missing_shard_with_other_weights_is_named(models, tmp_path):
    folder = models["qwen3_moe"]
    path = gguf_of(stacks_of(folder), tmp_path)
    with pytest.raises(hostmoe.Error, match="model-dense.safetensors is missing, and holds more than experts"):
        last_block(sharded_copy(folder, tmp_path / "model", ["dense"]), kt_weight_path=path)


@pytest.mark.parametrize("place", ["usual", "given"])
def test_only_shards_with_other_weights_are_fetched(models, tmp_path, monkeypatch, place):
    folder = models["deepseek_v3"]
    cache_model(sharded_copy(folder, tmp_path / "model"), tmp_path / place, "tiny/deepseek")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "usual"))
    monkeypatch.setattr(_hub, "hf_hub_download", mock.Mock(wraps=_hub.hf_hub_download))
    config, load = ModelConfig(str(folder), dtype="float32"), LoadConfig(download_dir=str(tmp_path / "given"))
    config.model_path = "tiny/deepseek"
    with get_exec().moe.override(kt_weight_path=gguf_of(stacks_of(folder), tmp_path, "deepseek2")):
        model = load_model(model_config=config, load_config=load, device_config=DeviceConfig("cpu"))
    fetched = {call.args[1] for call in _hub.hf_hub_download.call_args_list}
    assert fetched == {"model.safetensors.index.json", "model-dense.safetensors"}
    assert_same(output_of(model.model.layers[-1].mlp), output_of(last_block(folder, kt_weight_path=None)))


@pytest.mark.parametrize("place", ["cpu", "gpu"])
def test_a_head_reads_only_its_own_shard(models, tmp_path, monkeypatch, place):
    """The model's third layer becomes the head."""
    original = models["deepseek_v3"]
    expected, stacks = output_of(last_block(original, kt_weight_path=None)), stacks_of(original)
    path = gguf_of(stacks | {2: [each * 0 for each in stacks[2]]}, tmp_path, "deepseek2")
    monkeypatch.setenv("HOSTMOE_DRAFT", place)
    parts = {"enorm": (64,), "hnorm": (64,), "shared_head.norm": (64,), "eh_proj": (64, 128)}
    head = {f"model.layers.2.{name}.weight": torch.ones(shape) for name, shape in parts.items()}
    whole = changed_copy(original, tmp_path / "whole", head, num_hidden_layers=2, num_nextn_predict_layers=1)
    folder = sharded_copy(whole, tmp_path / "model", absent=[1])
    last_block(folder, kt_weight_path=path)
    as_draft = get_model().override(
        model_path=str(folder), moe_backends=draft_build_moe_backends(current_moe_backends())
    )
    with as_draft, get_exec().moe.override(kt_weight_path=path):
        config = ModelConfig(str(folder), dtype="float32", is_draft_model=True)
        draft = load_model(model_config=config, load_config=LoadConfig(), device_config=DeviceConfig("cpu"))
    assert len(draft.model.decoder.mlp.experts.w13_weight) == (0 if place == "cpu" else 8)
    assert_same(output_of(draft.model.decoder.mlp), expected)


def test_the_variable_picks_the_gguf_file_among_safetensors(resolved, models, tmp_path):
    folder = changed_copy(models["qwen3_moe"], tmp_path)
    path, os.environ["HOSTMOE_GGUF"] = gguf_of(stacks_of(folder), folder), str(folder)
    settings = resolving_view(resolved(folder))
    assert (settings.kt_weight_path, settings.kt_method) == (path, "LLAMAFILE")
    with pytest.raises(ValueError, match="but --kt-weight-path other.gguf: leave one out"):
        resolved(folder, "--kt-weight-path", "other.gguf")


def test_a_wrong_path_is_refused_with_the_arguments(resolved, models, tmp_path):
    os.environ["HOSTMOE_GGUF"] = str(tmp_path / "absent.gguf")
    with pytest.raises(hostmoe.Error, match="HOSTMOE_GGUF names .*absent.gguf, which does not exist"):
        resolved(models["qwen3_moe"])


def zeros(experts=8):
    return [np.zeros((experts, 64, 64), "f")] * 3


@pytest.mark.parametrize(
    ("stacks", "extra", "message"),
    [
        (None, None, "absent.gguf"),
        ({1: zeros(), 2: zeros(4)}, None, r"layer 2 of .*experts.gguf.*\(4, 64, 64\), but the model's"),
        ({1: zeros()}, None, "experts.gguf.*layer 2"),
        (dict.fromkeys(range(3), zeros()), None, "it has experts in layer 0, where this one has none"),
        (dict.fromkeys(range(1, 5), zeros()), None, "it has experts in layer 4, where this one has none"),
        ({1: zeros(), 2: zeros()}, {"blk.1.ffn_gate_inp.per_expert_scale": np.ones(8, "f")}, "a second time"),
    ],
    ids=["absent", "fewer_experts", "fewer_layers", "dense_layer", "more_layers", "router_scales"],
)
def test_another_models_file_is_refused_before_the_weights(models, tmp_path, monkeypatch, stacks, extra, message):
    monkeypatch.setattr(DefaultModelLoader, "_prepare_weights", lambda *_, **__: pytest.fail("the download has begun"))
    path = gguf_of(stacks, tmp_path, "deepseek2", extra) if stacks else str(tmp_path / "absent.gguf")
    with pytest.raises(hostmoe.Error, match=message):
        last_block(models["deepseek_v3"], kt_weight_path=path)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "awq"}, "AWQ"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "AWQ"),
        ({"quant_method": "modelopt", "quant_algo": "INT8_SQ"}, "SmoothQuant"),
        ({"quant_method": "compressed-tensors", "transform_config": {"config_groups": {"R1": {}}}}, "a transform"),
        ({"quant_method": "quark", "algo_config": [{"name": "rotation"}]}, "Quark"),
    ],
)
def test_weights_that_fit_only_their_own_experts_are_refused(models, tmp_path, settings, cause):
    _gguf.check_other_weights(Qwen3MoeConfig(quantization_config={"quant_method": "fp8", "transform_config": {}}))
    folder = models["qwen3_moe"]
    config = ModelConfig(str(folder), dtype="float32")
    config.hf_config.quantization_config = settings
    with (
        get_exec().moe.override(kt_weight_path=gguf_of(stacks_of(folder), tmp_path)),
        pytest.raises(hostmoe.Error, match=f"changed by {cause}"),
    ):
        load_model(model_config=config, load_config=LoadConfig(), device_config=DeviceConfig("cpu"))
