"""The hook and the helpers, on a few tiny models."""

import copy
import functools
import gc
import json
import os
import pickle
import re
import subprocess
import weakref
from unittest import mock

import accelerate
import gguf
import peft
import pytest
import torch
import transformers
from printed_commands import printed_command, search_path
from published import fp8
from safetensors.torch import load_file, save_file
from support import error_of, held_bytes, write_gguf
from tiny_models import TOKENS, experts_of, tiny_model

import hostmoe
import hostmoe.transformers
from hostmoe.transformers import from_pretrained, offload


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def model():
    return tiny_model("qwen3_moe")


def logits(model):
    return model(TOKENS).logits.float().numpy()


def hits(model):
    return [sum(module._hostmoe.layer().expert_hits()) for module in experts_of(model).values()]


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-4), (torch.bfloat16, 0.03), (torch.float16, 0.004)])
def test_one_argument_selects_it(tmp_path, model, dtype, limit):
    model.save_pretrained(tmp_path)
    load = transformers.AutoModelForCausalLM.from_pretrained
    ours = load(tmp_path, dtype=dtype, experts_implementation="hostmoe")
    assert error_of(logits(ours), logits(load(tmp_path, dtype=dtype))) < limit
    assert hits(ours) == [2 * TOKENS.numel()] * 2


def test_the_hook_names_each_layer_as_the_model_does(model):
    model.set_experts_implementation("hostmoe")
    logits(model)
    for name, module in experts_of(model).items():
        assert repr(module._hostmoe.layer()).startswith(f"Layer('{name}', ")


def test_offloaded_layers_are_counted_under_their_names(model, tmp_path, monkeypatch):
    monkeypatch.setenv("HOSTMOE_WATCH", str(tmp_path))
    with hostmoe.Backend(threads=1) as backend:
        offload(model, backend=backend)
        (counters,) = (json.loads(file.read_text()) for file in tmp_path.glob("counters-*"))
    expected = [(f"model.layers.{number}.mlp.experts", number) for number in range(2)]
    assert [(each["name"], each["layer"]) for each in counters["layers"]] == expected


@pytest.mark.parametrize(
    "family",
    ["qwen3_moe", "aria", "openai_privacy_filter", "gpt_oss"],
    ids=["plain", "transposed", "biased", "alternating"],
)
def test_the_hook_follows_every_write_to_the_weights(tmp_path, family):
    model = tiny_model(family)
    ours = copy.deepcopy(model)
    ours.set_experts_implementation("hostmoe")
    with torch.inference_mode():
        logits(ours)
    for write in (
        lambda weights: weights.neg_(),
        lambda weights: setattr(weights, "data", weights.data * 1.5),
        lambda weights: weights.data[1:].neg_(),  # as merging an adapter does, unseen by PyTorch's version counter
    ):
        before = logits(model)
        for each in (model, ours):
            for module in experts_of(each).values():
                for weights in module.parameters():
                    write(weights)
        assert error_of(logits(ours), logits(model)) < 1e-4 < error_of(before, logits(model))
    ours.save_pretrained(tmp_path)
    saved = type(model).from_pretrained(tmp_path)
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)), saved):
        assert error_of(logits(twin), logits(model)) < 1e-4


@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_layers_that_accelerate_offloads_are_not_loaded_for_each_token(tmp_path, model, place):
    model.save_pretrained(tmp_path / "model")
    load = functools.partial(
        transformers.AutoModelForCausalLM.from_pretrained, tmp_path / "model", experts_implementation="hostmoe"
    )
    if place == "disk":
        device_map = {"model.layers": "disk", "lm_head": "cpu"}
        device_map |= {f"model.{name}": "cpu" for name in ("embed_tokens", "norm", "rotary_emb")}
        ours = load(device_map=device_map, offload_folder=tmp_path / "offloaded")
    else:  # Beside a GPU, device_map="auto" puts the same hooks on the layers that stay on the CPU.
        ours = accelerate.cpu_offload(load(), execution_device="cpu")
    assert all(module.down_proj.is_meta for module in experts_of(ours).values())
    for _ in range(3):
        assert error_of(logits(ours), logits(model)) < 1e-4
    assert hits(ours) == [3 * 2 * TOKENS.numel()] * 2


def test_offload_takes_the_weights_that_accelerate_holds(model):
    expected = logits(model)
    offload(accelerate.cpu_offload(model, execution_device="cpu"))
    assert error_of(logits(model), expected) < 1e-4


def test_the_state_dict_of_an_offloaded_model_cannot_be_saved(tmp_path, model):
    expected = logits(model)
    offload(model)
    for save in (
        lambda state: torch.save(state, tmp_path / "state"),
        lambda state: torch.save(
            {name: each.detach().cpu().clone() for name, each in state.items()}, tmp_path / "copy"
        ),
        lambda state: torch.save(copy.deepcopy(state), tmp_path / "copy"),
        lambda state: save_file(state, tmp_path / "state.safetensors"),
    ):
        with pytest.raises(hostmoe.Error, match="would lack them"):
            save(model.state_dict())
    model.load_state_dict(model.state_dict())
    with pytest.raises(RuntimeError, match="Unexpected key"):
        model.load_state_dict(tiny_model("qwen3_moe").state_dict())
    accelerate.dispatch_model(model, accelerate.infer_auto_device_map(model, {"cpu": "1GB"}))
    assert error_of(logits(accelerate.cpu_offload(model, execution_device="cpu")), expected) < 1e-4


def test_a_variable_keeps_the_activations_from_being_rounded(tmp_path, model, monkeypatch):
    model.save_pretrained(tmp_path / "model")
    path = write_experts(tmp_path / "experts.gguf", model, "qwen3moe")
    rounded = logits(from_pretrained(tmp_path / "model", path))
    monkeypatch.setenv("HOSTMOE_PRECISE", "1")
    assert error_of(logits(from_pretrained(tmp_path / "model", path)), logits(model)) < 1e-4
    assert error_of(rounded, logits(model)) > 1e-3
    monkeypatch.setenv("HOSTMOE_PRECISE", "maybe")
    with pytest.raises(hostmoe.Error, match="must be 0 or 1"):
        offload(model)


@pytest.mark.parametrize(
    ("name", "value", "bits", "limit"),
    [("layout", "in_place", 0, 1e-4), ("quantize", "8", 8.5, 0.03), ("kernels", "onednn", 32, 1e-4)],
)
def test_variables_reach_the_layers_and_the_start_up_line(
    tmp_path, model, monkeypatch, caplog, name, value, bits, limit
):
    model.save_pretrained(tmp_path)
    monkeypatch.setenv(f"HOSTMOE_{name.upper()}", value)
    ours = from_pretrained(tmp_path)
    gc.collect()
    assert re.search(f"hostmoe holds the experts of 2 layers .* worker.*{name}={value}", caplog.text)
    assert {each._hostmoe.layer().weight_bytes for each in experts_of(ours).values()} == {
        held_bytes(4 * 3 * 64 * 32, bits)
    }
    assert error_of(logits(ours), logits(model)) < limit
    with pytest.raises(hostmoe.Error, match="would lack them"):
        ours.save_pretrained(tmp_path / "saved")


@pytest.mark.parametrize("layout", [None, "in_place"])
def test_offload_never_computes_from_tensors_that_it_has_freed(model, monkeypatch, layout):
    """The variable alone leaves tensors packed. The option keeps them alive."""
    monkeypatch.setenv("HOSTMOE_LAYOUT", "in_place")
    expected = logits(model)
    originals = [weakref.ref(module.down_proj.untyped_storage()) for module in experts_of(model).values()]
    offload(model, layout=layout)
    gc.collect()
    assert [original() is not None for original in originals] == [layout == "in_place"] * 2
    assert error_of(logits(model), expected) < 1e-4


def test_the_hook_stays_in_place_whatever_the_variables_and_says_so_once(model, monkeypatch, caplog):
    monkeypatch.setattr(hostmoe.transformers._hook, "_backends", {})
    for name, value in {"LAYOUT": "packed", "QUANTIZE": "4", "PRECISE": "1"}.items():
        monkeypatch.setenv(f"HOSTMOE_{name}", value)
    expected = logits(model)
    model.set_experts_implementation("hostmoe")
    assert error_of(logits(model), expected) < 1e-4
    assert (
        len(re.findall("hostmoe reads the experts .* worker.*layout=in_place quantize=0 precise=1", caplog.text)) == 1
    )


def test_the_whole_models_size_is_refused_before_the_weights(tmp_path, model, monkeypatch):
    model.save_pretrained(tmp_path)
    check = mock.Mock(side_effect=hostmoe.Error(kind="out_of_memory"))
    monkeypatch.setattr(hostmoe._runtimes, "_check_free_memory", check)
    with pytest.raises(hostmoe.Error, match="quantize to fewer bits"):
        from_pretrained(tmp_path, quantize_bits=8)
    from_pretrained(tmp_path, offload_options={"check_memory": False})
    offload(model, tmp_path)  # Freeing the originals makes room.
    check.assert_called_once_with(2 * 4 * 3 * 64 * 32 * 8.5 / 8)


def test_generate_stops_after_a_failure_on_a_stream(model, monkeypatch):
    """The backend is a stand-in, since PyTorch has no GPU here. The step is the last, which no call follows."""
    events = mock.Mock(**{"backend.check_streams.side_effect": hostmoe.Error("failed on a stream")})
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: events.stream)
    monkeypatch.setitem(hostmoe.transformers._steps.devices_of, events.backend, {torch.device("cuda")})
    model.generate(TOKENS, max_new_tokens=1)  # This model is none of hostmoe's yet.
    offload(model)
    with pytest.raises(hostmoe.Error, match="failed on a stream"):
        model.generate(TOKENS, max_new_tokens=1)
    assert events.mock_calls == [mock.call.stream.synchronize(), mock.call.backend.check_streams()]


def test_a_model_made_in_inference_mode():
    with torch.inference_mode():
        model = tiny_model("qwen3_moe")
        expected = logits(model)
        model.set_experts_implementation("hostmoe")
        assert error_of(logits(model), expected) < 1e-4


def test_backward_fails_rather_than_leaving_the_experts_out(model):
    model.set_experts_implementation("hostmoe")
    with torch.enable_grad():
        total = model(TOKENS).logits.sum()
    with pytest.raises(RuntimeError, match="hostmoe"):
        total.backward()


@pytest.mark.parametrize(
    "function", [torch.nn.Tanh(), torch.nn.LeakyReLU(), lambda x: torch.nn.functional.silu(x).clamp(max=900)]
)
def test_an_unknown_activation_is_refused(model, function):
    *_, last = experts_of(model).values()
    del last.act_fn
    last.act_fn = function
    with pytest.raises(hostmoe.Error, match="activation that hostmoe does not compute"):
        offload(model)
    logits(model)  # nothing was freed
    model.set_experts_implementation("hostmoe")
    with pytest.raises(hostmoe.Error, match="activation that hostmoe does not compute"):
        logits(model)


def test_offloading_frees_the_originals(tmp_path, model):
    expected = logits(model)
    originals = [
        weakref.ref(each.untyped_storage()) for module in experts_of(model).values() for each in module.parameters()
    ]
    offload(model, quantize_bits=8)
    assert [original() for original in originals] == [None] * 4
    assert 1e-4 < error_of(logits(model), expected) < 0.03
    assert error_of(logits(copy.deepcopy(model).to("cpu", torch.float16)), logits(model)) < 0.02
    for lossy in (
        lambda: model.model.save_pretrained(tmp_path),
        lambda: model.save_pretrained(tmp_path),
        lambda: pickle.dumps(model),
        lambda: offload(model),
    ):
        with pytest.raises(hostmoe.Error):
            lossy()
    for implementation in ("eager", "grouped_mm", "batched_mm"):
        model.set_experts_implementation(implementation)
        with pytest.raises(hostmoe.Error, match="holds"):
            logits(model)


def test_the_layers_go_with_the_model():
    model = tiny_model("qwen3_moe")
    offload(model)
    layers = [weakref.ref(module._hostmoe.layer()) for module in experts_of(model).values()]
    del model
    gc.collect()
    assert [layer() for layer in layers] == [None, None]


def test_an_interrupted_offload_leaves_a_working_model(model):
    expected, loads = logits(model), iter([1])
    with pytest.raises(StopIteration):
        offload(model, progress=lambda done, total: next(loads))
    assert error_of(logits(model), expected) < 1e-4
    offload(model)
    assert error_of(logits(model), expected) < 1e-4


def test_a_dense_model_is_refused():
    with pytest.raises(hostmoe.Error, match="no experts"):
        offload(torch.nn.Linear(2, 2))


def write_experts(path, model, architecture, extra=None):
    """The model then holds what the file does."""
    modules = list(experts_of(model).values())
    layers = {n: [*module.gate_up_proj.chunk(2, 1), module.down_proj.data] for n, module in enumerate(modules)}
    arrays = {n: [each.detach().numpy() for each in weights] for n, weights in layers.items()}
    for n, stored in write_gguf(path, arrays, architecture, gguf.GGMLQuantizationType.Q4_0, extra).items():
        for weights, values in zip(layers[n], stored, strict=True):
            weights.copy_(torch.from_numpy(values))
    return path


def test_experts_come_from_a_gguf_file(tmp_path, model):
    model.save_pretrained(tmp_path / "model")
    before = logits(model)
    path = write_experts(tmp_path / "experts.gguf", model, "qwen3moe")
    ours = from_pretrained(tmp_path / "model", path, offload_options={"precise": True})
    assert error_of(logits(ours), logits(model)) < 1e-4 < error_of(logits(ours), before)
    with pytest.raises(hostmoe.Error, match=r"layer 0 of .*\(4, 64, 32\), but the model's are \(4, 64, 96\)"):
        offload(tiny_model("qwen3_moe", moe_intermediate_size=96), path)


def test_a_gguf_file_is_refused_beside_weights_that_awq_has_scaled(tmp_path, model):
    path = write_experts(tmp_path / "experts.gguf", model, "qwen3moe")
    model.config.quantization_config = {"quant_method": "awq"}
    with pytest.raises(hostmoe.Error, match="changed by AWQ"):
        offload(model, path)


def test_shards_with_only_experts_are_not_needed_beside_a_gguf_file(tmp_path, model):
    folder = tmp_path / "model"
    model.save_pretrained(folder, max_shard_size="8KB")
    path = write_experts(tmp_path / "experts.gguf", model, "qwen3moe")
    shards = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    others = {shard for name, shard in shards.items() if ".experts." not in name}
    assert len(others) < len(set(shards.values()))
    for shard in set(shards.values()) - others:
        (folder / shard).unlink()
    ours = from_pretrained(folder, path, offload_options={"precise": True})
    assert error_of(logits(ours), logits(model)) < 1e-4
    assert ours.name_or_path == str(folder)
    (folder / min(others)).unlink()
    with pytest.raises(hostmoe.Error, match=f"{min(others)} is missing"):
        from_pretrained(folder, path)


def test_an_activation_lets_an_unknown_architecture_be_read(tmp_path, model):
    model.save_pretrained(tmp_path / "model")
    path = write_experts(tmp_path / "experts.gguf", model, "novel")
    with pytest.raises(hostmoe.Error, match="'novel' is unknown"):
        from_pretrained(tmp_path / "model", path)
    ours = from_pretrained(tmp_path / "model", path, activation=hostmoe.Activation(), offload_options={"precise": True})
    assert error_of(logits(ours), logits(model)) < 1e-4


@pytest.mark.parametrize("function", ["gelu", "relu"])
def test_the_function_in_the_config_is_followed(tmp_path, function):
    model = tiny_model("qwen3_moe", hidden_act=function)
    model.save_pretrained(tmp_path)
    assert error_of(logits(from_pretrained(tmp_path)), logits(model)) < 1e-4


def test_requests_that_cannot_work_are_refused_with_advice(tmp_path, model):
    with pytest.raises(hostmoe.Error, match="as `checkpoint`"):
        from_pretrained(tmp_path, gguf_file="model.gguf")
    with pytest.raises(hostmoe.Error, match=r"has no config\.json"):
        from_pretrained(tmp_path)
    with pytest.raises(hostmoe.Error, match="nothing would compute"):
        offload(model, left_out=[1])


def with_adapter(folder, model, **targets):
    """Saves the model in base, and the adapter beside it."""
    model.save_pretrained(folder / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(folder / "base")
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=2, init_lora_weights=False, **targets)).eval()
    adapted.save_pretrained(folder / "adapter")
    assert error_of(logits(adapted), logits(model)) > 0.01
    return adapted


def test_an_adapter_elsewhere_applies(tmp_path, model):
    expected = logits(with_adapter(tmp_path, model, target_modules=["v_proj"]))
    assert error_of(logits(from_pretrained(tmp_path / "adapter")), expected) < 1e-4
    ours = from_pretrained(tmp_path / "base")
    twin = copy.deepcopy(ours)
    twin.load_adapter(str(tmp_path / "adapter"))
    assert error_of(logits(twin), expected) < 1e-4
    assert error_of(logits(ours), logits(model)) < 1e-4


def test_an_adapter_on_the_experts_is_refused_until_it_is_merged(tmp_path, model):
    adapted = with_adapter(
        tmp_path, model, target_modules=["v_proj"], target_parameters=["experts.gate_up_proj", "experts.down_proj"]
    )
    expected = logits(adapted)
    bare, hooked = from_pretrained(tmp_path / "base"), copy.deepcopy(adapted)
    hooked.set_experts_implementation("hostmoe")
    for attempt in (
        lambda: from_pretrained(tmp_path / "adapter"),
        lambda: bare.load_adapter(str(tmp_path / "adapter")),
        lambda: bare.load_adapter(str(tmp_path), adapter_kwargs={"subfolder": "adapter"}),
        lambda: logits(peft.PeftModel.from_pretrained(from_pretrained(tmp_path / "base"), tmp_path / "adapter")),
        lambda: offload(adapted),
        lambda: logits(hooked),
    ):
        with pytest.raises(hostmoe.Error, match="merge_and_unload"):
            attempt()
    merged = adapted.merge_and_unload()
    offload(merged)
    assert error_of(logits(merged), expected) < 1e-4


def test_gemmas_expert_scale_is_applied_once(tmp_path):
    model = tiny_model("gemma4")
    routers = [module for module in model.modules() if hasattr(module, "per_expert_scale")]
    scales = {
        f"blk.{n}.ffn_down_exps.scale": router.per_expert_scale.uniform_(0.2, 3).detach().numpy()
        for n, router in enumerate(routers)
    }
    path = write_experts(tmp_path / "experts.gguf", model, "gemma4", scales)
    expected = logits(model)
    offload(model, path, precise=True)
    assert error_of(logits(model), expected) < 1e-4


@pytest.mark.parametrize(
    "family",
    [
        "qwen3_moe",
        "mixtral",
        "granitemoe",
        "gpt_oss",
        "nemotron_h",
        "deepseek_v3",
        "gemma4",
        "mimo_v2_flash",
        "qwen4_exp",
    ],
)
def test_from_pretrained_never_loads_the_experts(tmp_path, monkeypatch, capfd, family):
    model = tiny_model(family)
    model.save_pretrained(tmp_path)

    def check_then_offload(loaded, *arguments, **options):
        assert all(module.down_proj.is_meta for module in experts_of(loaded).values())
        offload(loaded, *arguments, **options)

    monkeypatch.setattr(hostmoe.transformers._loading, "offload", check_then_offload)
    assert error_of(logits(from_pretrained(tmp_path)), logits(model)) < 1e-4
    assert "UNEXPECTED" not in capfd.readouterr().err
    assert not any(each.is_meta for each in tiny_model(family).parameters())


def test_from_pretrained_reads_an_fp8_checkpoint(tmp_path):
    tiny_model("qwen3_moe").save_pretrained(tmp_path)
    tensors, config = load_file(tmp_path / "model.safetensors"), json.loads((tmp_path / "config.json").read_text())
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        parts, _ = fp8((32, 32), "weight_scale_inv")(tensors[name])
        tensors |= {name.removesuffix("weight") + key: part for key, part in parts.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    ours = from_pretrained(tmp_path, dtype=torch.float32, offload_options={"precise": True})
    assert error_of(logits(ours), logits(stock)) < 1e-4


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_it_compiles_into_one_graph(backend):
    """A second model must not run the first one's experts."""
    for seed, prepare in enumerate([lambda model: model.set_experts_implementation("hostmoe")] * 2 + [offload]):
        model = tiny_model("qwen3_moe", seed=seed)
        block, states = model.model.layers[0].mlp, torch.randn(1, 5, model.config.hidden_size)
        expected = block(states)
        prepare(model)
        compiled = torch.compile(block, backend=backend, fullgraph=True)
        assert error_of(compiled(states), expected.numpy()) < 1e-4
        assert sum(block.experts._hostmoe.layer().expert_hits()) == 10
    torch.compiler.reset()


def test_a_whole_model_compiles(model):
    expected = logits(model)
    model.set_experts_implementation("hostmoe")
    assert error_of(logits(torch.compile(model, backend="aot_eager", fullgraph=True)), expected) < 1e-4


def test_the_example_generates_text(tmp_path, model):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(model.config.vocab_size)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    tokenizer.save_pretrained(tmp_path)
    model.save_pretrained(tmp_path)
    expected = model.generate(torch.tensor([[5, 6]]), max_new_tokens=6, do_sample=False)[0, 2:]
    line = printed_command("transformers", tmp_path) + " 'w5 w6' --tokens 6"
    output = subprocess.check_output(line, shell=True, text=True, env=os.environ | {"PATH": search_path()})
    assert output.split() == tokenizer.decode(expected).split()
