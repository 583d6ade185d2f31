"""Each GGUF architecture against its formula in NumPy, on files that the gguf package writes, whole or split."""

import resource
import shutil

import gguf
import numpy as np
import pytest
from cli_test import EXPERTS, HIDDEN, TOKENS, TOP_K, TYPES, hostmoe, run

INTERMEDIATE = 40  # no multiple of a tile's rows


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def swiglu(limit=np.inf):
    return lambda gate, up: np.minimum(gate, limit) * sigmoid(np.minimum(gate, limit)) * np.clip(up, -limit, limit)


def oai(limit=7, alpha=1.702):
    return lambda gate, up: (g := np.minimum(gate, limit)) * sigmoid(alpha * g) * (np.clip(up, -limit, limit) + 1)


def capped(gate, up):
    return np.minimum(gate * sigmoid(gate), 2) * np.clip(up, -2, 2)


def geglu(gate, up):
    return gate / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3))) * up


def relu2(_, up):
    return np.maximum(up, 0) ** 2


def make_tensors(kinds=("gate", "up", "down"), extras=()):
    """Large enough weights that the clamps matter."""
    random = np.random.default_rng(3)
    tensors = {}
    for kind in kinds:
        rows, columns = (HIDDEN, INTERMEDIATE) if kind == "down" else (INTERMEDIATE * len(kind.split("_")), HIDDEN)
        shapes = {"weight": (EXPERTS, rows, columns), "bias": (EXPERTS, rows)}
        for part in ("weight", *extras):
            tensors[kind, part] = random.normal(0, 0.8, shapes.get(part, EXPERTS)).astype(np.float32)
    return tensors


def write(folder, architecture, tensors, limits=None, tensors_a_part=0, constants=None, others=None, top_k=TOP_K):
    writer = gguf.GGUFWriter(folder / "model.gguf", architecture, split_max_tensors=tensors_a_part)
    if top_k:
        writer.add_expert_used_count(top_k)
    if limits:
        writer.add_array(f"{architecture}.swiglu_clamp_exp", limits)
    for key, value in (constants or {}).items():
        writer.add_float32(f"{architecture}.{key}", value)
    for name, values in (others or {}).items():
        writer.add_tensor(name, values)
    for (kind, part), values in tensors.items():
        writer.add_tensor(f"blk.1.ffn_{kind}_exps.{part}", values)
    return finish(writer, folder)


def finish(writer, folder):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sorted(folder.glob("*.gguf"))


@pytest.fixture
def call():
    random = np.random.default_rng(4)
    return {
        "hidden_states": random.normal(size=(TOKENS, HIDDEN)).astype(np.float32),
        "expert_ids": random.integers(EXPERTS, size=(TOKENS, TOP_K)),
        "router_weights": random.uniform(0.2, 1, (TOKENS, TOP_K)).astype(np.float32),
    }


def check(path, call, tensors, activation, *options, weight_on_input=False):
    def project(kind, expert, values):
        product = tensors[kind, "weight"][expert].astype(np.float64) @ values
        scale, bias = tensors.get((kind, "scale"), np.ones(EXPERTS)), tensors.get((kind, "bias"), np.zeros(EXPERTS))
        return product * scale[expert] + bias[expert]

    expected = np.zeros((TOKENS, HIDDEN))
    for (token, slot), expert in np.ndenumerate(call["expert_ids"]):
        weight = float(call["router_weights"][token, slot])
        values = call["hidden_states"][token] * (weight if weight_on_input else 1)
        if ("gate_up", "weight") in tensors:
            gate, up = np.split(project("gate_up", expert, values), 2)
        else:
            gate, up = (
                project(kind, expert, values) if (kind, "weight") in tensors else None for kind in ("gate", "up")
            )
        expected[token] += project("down", expert, activation(gate, up)) * (1 if weight_on_input else weight)
    assert np.linalg.norm(run(path, call, *options) - expected) <= 1e-5 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("architecture", "activation", "layout", "limits"),
    [
        ("deepseek4", swiglu(2), {}, [5.0, 2.0, 9.0]),
        ("glm5-next", swiglu(), {}, [5.0, 0.0]),
        ("glm5next", swiglu(2), {}, [2.0]),
        ("hyv4", swiglu(2), {}, [2.0]),
        ("glm4moelite", swiglu(), {}, None),
        ("deepseekocr", swiglu(), {}, None),
        ("nemotron_h_omni", relu2, {"kinds": ["up", "down"]}, None),
        ("step35", capped, {}, [2.0]),
        ("gpt-oss", oai(), {"extras": ["bias"]}, None),
        ("maple", swiglu(2), {}, [2.0]),
        ("smallthinker", lambda gate, up: np.maximum(gate, 0) * up, {}, None),
        ("nomic-bert-moe", lambda _, up: geglu(up, 1), {"kinds": ["up", "down"]}, None),
        ("minimax-m3", oai(), {}, None),
        ("gemma4", geglu, {"kinds": ["gate_up", "down"], "extras": ["scale", "bias"]}, None),
        ("nemotron_h_moe", relu2, {"kinds": ["up", "down"], "extras": ["scale", "input_scale"]}, None),
        ("llama4", swiglu(), {"extras": ["scale", "bias"]}, None),
    ],
)
def test_the_architecture_decides(tmp_path, call, architecture, activation, layout, limits):
    tensors = make_tensors(**layout)
    (path,) = write(tmp_path, architecture, tensors, limits)
    check(path, call, tensors, activation, weight_on_input=architecture == "llama4")


def test_situ_takes_its_constants_from_the_file(tmp_path, call):
    tensors = make_tensors()
    assert "situ_linear_beta is missing" in run(write(tmp_path, "kimi-k3", tensors)[0], call, status=1)
    (path,) = write(
        tmp_path, "kimi-k3", tensors, constants={"activation.situ_beta": 2, "activation.situ_linear_beta": 3}
    )
    check(path, call, tensors, lambda gate, up: 2 * np.tanh(gate / 2) * sigmoid(gate) * 3 * np.tanh(up / 3))


def test_ollamas_gpt_oss_alternates_its_rows_and_others_with_biases_are_in_doubt(tmp_path, call):
    tensors = make_tensors(["gate_up", "down"], ["bias"])
    halves = {
        key: np.concatenate([values[:, ::2], values[:, 1::2]], 1) if key[0] == "gate_up" else values
        for key, values in tensors.items()
    }
    check(write(tmp_path, "gptoss", tensors)[0], call, halves, oai())
    for architecture in ("gpt-oss", "novel"):
        (path,) = write(tmp_path, architecture, tensors)
        assert "halves or alternate" in run(path, call, "--activation", "swiglu_oai", status=1)


def test_ollamas_first_gpt_oss_has_its_own_mxfp4_and_bf16_biases(tmp_path, call):
    random, tensors = np.random.default_rng(5), {}
    e2m1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "gptoss")
    for kind, rows, columns in [("gate_up", 2 * 96, HIDDEN), ("down", HIDDEN, 96)]:
        codes = random.integers(16, size=(EXPERTS, rows, columns // 32, 32), dtype=np.uint8)
        scales = random.integers(122, 126, (*codes.shape[:3], 1), dtype=np.uint8)
        blocks = np.concatenate([scales, codes[..., ::2] | codes[..., 1::2] << 4], -1).reshape(EXPERTS, rows, -1)
        bias = gguf.quantize(random.normal(size=(EXPERTS, rows)).astype(np.float32), TYPES.BF16)
        writer.add_tensor(f"blk.1.ffn_{kind}_exps.weight", blocks, raw_dtype=TYPES.MXFP4)
        writer.add_tensor(f"blk.1.ffn_{kind}_exps.bias", bias, raw_dtype=TYPES.BF16)
        writer.tensors[0][f"blk.1.ffn_{kind}_exps.weight"].dtype = 4
        weights = (np.concatenate([e2m1, -e2m1])[codes] * 2.0 ** (scales - 127.0)).reshape(EXPERTS, rows, columns)
        order = np.r_[0:rows:2, 1:rows:2] if kind == "gate_up" else np.arange(rows)
        tensors |= {(kind, "weight"): weights[:, order], (kind, "bias"): gguf.dequantize(bias, TYPES.BF16)[:, order]}
    (path,) = finish(writer, tmp_path)
    for layout in ("packed", "in_place"):
        check(path, call, tensors, oai(), "--precise", "--layout", layout)


def test_a_scale_for_each_expert_beside_the_router_applies_and_an_unknown_one_is_refused(tmp_path, call):
    tensors, scales = make_tensors(extras=["scale"]), np.linspace(0.5, 2, EXPERTS, dtype=np.float32)
    (path,) = write(tmp_path, "gemma4", tensors, others={"blk.1.ffn_gate_inp.per_expert_scale": scales})
    check(path, call, tensors | {("down", "scale"): tensors["down", "scale"] * scales}, geglu)
    for name in ("blk.1.ffn_gate_inp.gain", "blk.1.per_expert_gain.weight"):
        assert "no place" in run(write(tmp_path, "gemma4", tensors, others={name: scales})[0], call, status=1)


def test_a_router_with_more_outputs_than_experts_has_no_unused_id_among_them(tmp_path, call):
    call["expert_ids"][0, 0] = EXPERTS
    for outputs, status in [(EXPERTS, 0), (EXPERTS + 1, 1)]:
        router = {"blk.1.ffn_gate_inp.weight": np.zeros((outputs, HIDDEN), np.float32)}
        said = run(write(tmp_path, "qwen3moe", make_tensors(), others=router)[0], call, status=status)
    assert "no expert with weights" in said


def test_a_type_of_ik_llama_is_named(tmp_path, call):
    (path,) = write(tmp_path, "qwen3moe", make_tensors())
    data = bytearray(path.read_bytes())
    name = b"blk.1.ffn_down_exps.weight"
    data[data.index(name) + len(name) + 4 + 3 * 8] = 139
    path.write_bytes(data)
    assert "IQ4_K is one of ik_llama.cpp's own" in run(path, call, status=1)


def test_thousands_of_parts_need_few_descriptors(tmp_path, call):
    tensors, others = make_tensors(), {f"other.{index}": np.zeros(1, np.float32) for index in range(4096)}
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))  # The writer opens them all.
        parts = write(tmp_path, "qwen3moe", tensors, tensors_a_part=1, others=others)
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
        assert len(parts) == 4099
        for layout in ("packed", "in_place"):
            check(parts[0], call, tensors, swiglu(), "--layout", layout)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_an_unknown_architecture_runs_once_its_activation_is_stated(tmp_path, call):
    tensors = make_tensors()
    (path,) = write(tmp_path, "novel", tensors)
    assert "'novel' is unknown" in run(path, call, status=1)
    check(path, call, tensors, oai(3, 1.25), "--alpha", 1.25, "--limit", 3, "--activation", "swiglu_oai")
    assert "--activation" in run(path, call, "--limit", 3, status=2)


def test_a_layer_without_a_limit_in_the_list_is_refused(tmp_path, call):
    (path,) = write(tmp_path, "deepseek4", make_tensors(), [1.0, -1.0])
    assert "no usable limit for layer 1" in run(path, call, status=1)


def test_bench_takes_experts_without_a_gate(tmp_path):
    (path,) = write(tmp_path, "nemotron_h_moe", make_tensors(["up", "down"]))
    assert "top-2, f32\n" in hostmoe("bench", "--checkpoint", path, "--tokens", 1, "--seconds", 0).stdout


def test_a_split_model_opens_by_any_part_even_through_links(tmp_path, call):
    tensors = make_tensors(extras=["bias"])
    parts = write(tmp_path, "gpt-oss", tensors, tensors_a_part=2)
    assert len(parts) == 3
    for index, part in enumerate(parts):
        part.symlink_to(part.rename(tmp_path / f"blob{index}"))
    for part in parts:
        check(part, call, tensors, oai())
    assert "would overwrite" in run(parts[0], call, output=parts[2].name, status=1)


def test_a_bad_part_is_named(tmp_path, call):
    first, second, third = write(tmp_path, "qwen3moe", make_tensors(), tensors_a_part=1)
    third.write_bytes(third.read_bytes()[:-100])
    assert all(words in run(first, call, status=1) for words in [third.name, "ffn_down_exps", "truncated"])
    shutil.copy(third, second)
    assert f"{second}: despite its name, it is part 3 of 3" in run(first, call, status=1)
    second.unlink()
    assert f"{second}: cannot open" in run(third, call, status=1)
    assert "-00001-of-00003.gguf" in run(first.rename(tmp_path / "renamed.gguf"), call, status=1)
