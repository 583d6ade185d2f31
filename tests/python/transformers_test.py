"""The hook and the helpers, on a few tiny models."""

import copy
import gc
import json
import pickle
import subprocess
import sys
import weakref
from pathlib import Path

import gguf
import pytest
import torch
import transformers
from published import fp8
from safetensors.torch import load_file, save_file
from support import error_of, write_gguf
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


def test_the_packed_copy_follows_the_weights(model):
    ours = copy.deepcopy(model)
    ours.set_experts_implementation("hostmoe")
    logits(ours)
    for each in (model, ours):
        for module in experts_of(each).values():
            module.down_proj.neg_()
    assert error_of(logits(ours), logits(model)) < 1e-4
    for each in (model, ours):
        for module in experts_of(each).values():
            module.gate_up_proj.data = module.gate_up_proj.data * 2
    assert error_of(logits(ours), logits(model)) < 1e-4
    for each in (model, ours):
        for module in experts_of(each).values():
            module.down_proj.data += 0.1  # as merging an adapter does, unseen by PyTorch's version counter
    assert error_of(logits(ours), logits(model)) < 1e-4
    logits(ours)
    assert hits(ours) == [4 * TOKENS.numel()] * 2, "it packed unchanged weights again"
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert error_of(logits(twin), logits(model)) < 1e-4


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
    "function", [torch.nn.GELU(), torch.nn.ReLU(), lambda x: torch.nn.functional.silu(x).clamp(max=900)]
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
    with pytest.warns(UserWarning, match="lacks the experts"):
        model.state_dict()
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
    with pytest.raises(hostmoe.Error, match=r"but those of model\.layers\.0\.mlp\.experts are"):
        offload(tiny_model("qwen3_moe", moe_intermediate_size=96), path)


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
    "family", ["qwen3_moe", "mixtral", "granitemoe", "gpt_oss", "nemotron_h", "deepseek_v3", "gemma4"]
)
def test_from_pretrained_never_loads_the_experts(tmp_path, monkeypatch, capfd, family):
    model = tiny_model(family)
    model.save_pretrained(tmp_path)

    def check_then_offload(loaded, *arguments, **options):
        assert all(module.down_proj.is_meta for module in experts_of(loaded).values())
        offload(loaded, *arguments, **options)

    monkeypatch.setattr(hostmoe.transformers._offload, "offload", check_then_offload)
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
    example = Path(__file__).parents[2] / "examples/generate.py"
    output = subprocess.check_output([sys.executable, example, tmp_path, "w5 w6", "--tokens", "6"], text=True)
    assert output.split() == tokenizer.decode(expected).split()
