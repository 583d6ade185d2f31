"""Hugging Face folders as users have them, good and bad, and what `inspect` says of them."""

import json
import os
import pty
import subprocess

import numpy as np
import pytest
from cli_test import hostmoe, is_in_memory
from safetensors.numpy import load_file, save_file

SIDE, EXPERTS = 64, 3
BITS = {"F64": 64, "F32": 32, "I32": 32, "F16": 16, "BF16": 16}
INDEX = "model.safetensors.index.json"


def name_of(rest, layer=1):
    return f"model.layers.{layer}.mlp.experts.{rest}"


def each_matrix(parts, experts=EXPERTS):
    kinds = ("gate", "up", "down")
    return {name_of(f"{e}.{kind}_proj.{part}"): parts[part] for e in range(experts) for kind in kinds for part in parts}


def write_shard(path, tensors):
    """A tensor is an F32 or I32 array, or (type, shape) for zeros that take no room on the disk."""
    header, size = {}, 0
    for name, tensor in tensors.items():
        is_array = isinstance(tensor, np.ndarray)
        dtype, shape = ("F32" if tensor.dtype == np.float32 else "I32", tensor.shape) if is_array else tensor
        end = size + int(np.prod(shape)) * BITS.get(dtype, 8) // 8
        header[name], size = {"dtype": dtype, "shape": shape, "data_offsets": [size, end]}, end
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, tensor in tensors.items():
            file.seek(8 + len(text) + header[name]["data_offsets"][0])
            file.write(tensor.tobytes() if isinstance(tensor, np.ndarray) else b"")
        file.truncate(8 + len(text) + size)


class Model:
    def __init__(self, root):
        random = np.random.default_rng(1)
        self.root, self.folder = root, root / "mon modèle"
        self.config = {"model_type": "qwen3_moe", "hidden_size": SIDE, "num_experts": EXPERTS, "num_experts_per_tok": 2}
        self.tensors = {
            name: random.normal(0, 0.1, (SIDE, SIDE)).astype(np.float32) for name in each_matrix({"weight": 0})
        }
        self.shards = [self.folder / f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
        self.call = {
            "hidden_states": random.normal(size=(2, SIDE)).astype(np.float32),
            "expert_ids": np.array([[0, 2], [1, 2]]),
            "router_weights": np.ones((2, 2), np.float32),
        }
        self.folder.mkdir()
        save_file(self.call, root / "in")

    def save(self):
        where = {name: self.shards[index % 2].name for index, name in enumerate(self.tensors)}
        for shard in self.shards:
            write_shard(shard, {name: tensor for name, tensor in self.tensors.items() if where[name] == shard.name})
        (self.folder / INDEX).write_text(json.dumps({"weight_map": where}))
        (self.folder / "config.json").write_text(json.dumps(self.config, indent=2))
        return self

    def run(self, *options, status=0, path=None, layer=1):
        files = ("--input", self.root / "in", "--output", self.root / "out")
        return hostmoe("run", path or self.folder, "--layer", layer, *files, *options, status=status)

    def check(self, *options, limit=1e-5, without=(), path=None):
        expected = np.zeros((2, SIDE))
        for (token, _), expert in np.ndenumerate(self.call["expert_ids"]):
            gate, up, down = (self.tensors[name_of(f"{expert}.{kind}_proj.weight")] for kind in ("gate", "up", "down"))
            state = self.call["hidden_states"][token].astype(np.float64)
            expected[token] += (
                (expert not in without) * down @ (gate @ state / (1 + np.exp(-gate @ state)) * (up @ state))
            )
        self.run(*options, path=path)
        assert np.linalg.norm(load_file(self.root / "out")["output"] - expected) <= limit * np.linalg.norm(expected)

    def refuses(self, *causes, **arguments):
        message = self.run(status=1, **arguments).stderr
        assert all(str(cause) in message for cause in (self.folder, *causes)), message


@pytest.fixture
def model(tmp_path):
    return Model(tmp_path)


def test_a_folder_opens_by_any_of_its_files_even_through_links(model):
    for number, file in enumerate(list(model.save().folder.iterdir())):
        file.symlink_to(file.rename(model.root / f"blob{number}"))
    for path in [model.folder, *model.folder.iterdir()]:
        model.check(path=path)
    (model.root / "out").unlink()
    (model.root / "out").symlink_to(model.folder / "config.json")
    assert "would overwrite" in model.run(status=1).stderr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_config_may_come_from_windows_or_python(model, encoding):
    config = model.config | {"time_step_limit": [-np.inf, np.inf, np.nan], "note": 'é "NaN [ \\'}
    text = ("\ufeff" if encoding == "utf-16-be" else "") + json.dumps(config, indent=2, ensure_ascii=False)
    (model.save().folder / "config.json").write_text(text, encoding, newline="\r\n")
    model.check()


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_an_index_in_utf_16_keeps_the_letters_of_its_names(model, encoding):
    model.shards = [model.folder / "modèle.safetensors", model.folder / "模型𠮷.safetensors"]
    index = model.save().folder / INDEX
    text = "\ufeff" + json.dumps(json.loads(index.read_text()), ensure_ascii=False)
    index.write_text(text, encoding)
    model.check()
    index.write_text(text.replace("è", "\ud800"), encoding, errors="surrogatepass")
    model.refuses(INDEX, "malformed", "line 1")


def test_the_last_of_two_equal_keys_counts_as_in_python(model):
    config = model.save().folder / "config.json"
    config.write_text('{"hidden_act": "tanh", "hidden_act": "silu",' + config.read_text()[1:])
    model.check()


def test_tensors_beside_the_routed_experts_are_left_alone(model):
    others = ["mtp.layers.1.mlp.experts.0.w1.weight", "model.layers.1.mlp.shared_experts.up_proj.weight", "lm_head"]
    model.tensors |= dict.fromkeys(others, ("F64", [2]))
    model.config["quantization_config"] = {"quant_method": "awq"}
    model.save().check()


def test_layer_options(model):
    model.save().check("--leave-out", "0,1", without=(0, 1))
    model.check("--quantize", 8, limit=0.03)
    assert "in place" in model.run("--quantize", 4, "--layout", "in_place", status=1).stderr


def test_damaged_and_missing_files_are_named(model):
    shard = model.save().shards[1]
    shard.write_bytes(shard.read_bytes()[:-1])
    model.refuses(shard, "2.up_proj.weight", "truncated")
    shard.write_text("version https://git-lfs.github.com/spec/v1\n")
    model.refuses(shard, "Git LFS")
    shard.write_bytes((100_000_001).to_bytes(8, "little") + b"{")
    model.refuses(shard, "header has 100000001 bytes; the limit is")
    write_shard(shard, {"other": ("F32", [1])})
    model.refuses(shard, "0 of the 4 expert tensors")
    shard.unlink()
    model.refuses(shard, "cannot open")
    for target in ["../model.safetensors", "/dev/null", "a\x1b", "a\x9b", "a\u202e", 3]:
        (model.folder / INDEX).write_text(json.dumps({"weight_map": {"x": target}}))
        model.refuses(INDEX, "no file of the folder")
    (model.folder / INDEX).rename(model.folder / "pytorch_model.bin")
    model.refuses("no index, and only 1 of 2 shards")
    model.shards[0].unlink()
    model.refuses("no model.safetensors", "PyTorch")
    for text, cause in [
        ("{", "malformed"),
        ("[" * 99, "nested"),
        ("[" + "0," * 5_000_000, "more values"),
        ("", "empty"),
    ]:
        (model.folder / "config.json").write_text(text)
        model.refuses("config.json", cause)
    (model.folder / "config.json").unlink()
    model.refuses("no config.json")


def test_a_dense_layer_or_model_is_refused(model):
    model.save().refuses("layer 0 has no routed experts", layer=0)
    model.tensors = {"model.layers.1.mlp.up_proj.weight": ("F32", [2, 2])}
    model.save().refuses("dense")
    assert "dense" in hostmoe("inspect", model.folder, status=1).stderr


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "novel\x1b"}, "'novel\\x1b' is unknown"),
        ({"model_type": None}, "model_type in config.json is missing"),
        ({"hidden_act": "tanh"}, "hidden_act in config.json is 'tanh'"),
        ({"hidden_act": "situ"}, "lacks the constants"),
        ({"swiglu_limits": [0, 7]}, "has a swiglu_limit"),
        ({"model_type": "step3p5", "swiglu_limits": [7]}, "list of limits"),
        ({"swiglu_limit": 7}, "has a swiglu_limit"),
        ({"model_type": "deepseek_v4", "swiglu_limit": "10"}, "must be a number"),
        ({"model_type": "deepseek_v4", "swiglu_limit": np.nan}, "must be a number"),
    ],
)
def test_an_activation_that_is_not_known_must_be_stated(model, config, cause):
    model.config |= config
    model.save().refuses(cause)
    model.check("--activation", "swiglu", "--limit", "inf")


SQUARE = [SIDE, SIDE]
FP8 = {"weight": ("F8_E4M3", SQUARE)}
GPTQ = {"qweight": ("I32", [8, SIDE]), "scales": ("F16", [2, SIDE]), "qzeros": ("I32", [2, 8])}
NIBBLES = {"weight_packed": ("U8", [SIDE, 32]), "weight_scale": ("U8", [SIDE, 2])}
NVFP4 = {"weight": ("U8", [SIDE, 32]), "weight_scale": ("F8_E4M3", [SIDE, 4]), "weight_scale_2": ("F32", [])}
GPTQ_CONFIG = {"quant_method": "gptq", "bits": 4, "group_size": 32}
ROTATED = {"transform_config": {"config_groups": {"v": {"apply": [{"location": "input"}]}}}}


@pytest.mark.parametrize(
    ("parts", "quantization", "causes"),
    [
        ({"weight": ("F64", SQUARE)}, {}, ["down_proj.weight' in model-0000", "F64 is not supported"]),
        ({"weight": ("F32", [SIDE])}, {}, ["not a matrix"]),
        ({"weight": ("F32", [32, SIDE])}, {}, ["32 outputs", "config.json says 64"]),
        ({"weight": ("F32", [SIDE, 32])}, {}, ["gate_proj.weight", "implies 32 and 64"]),
        ({"weight": ("F16", [1, 300_000])}, {}, ["beyond the limits"]),
        ({"weight": ("F32", SQUARE), "weight_scale": ("F32", [])}, {}, ["weight_scale", "no place"]),
        ({"weight": ("F32", SQUARE), "lora\x1b": ("F32", [1])}, {}, ["lora\\x1b", "no place"]),
        ({"weight": ("F32", SQUARE), "bias": ("F32", [3])}, {}, ["bias", "imply [64]"]),
        (FP8, {}, ["weight_scale_inv", "expert 0's down_proj is missing"]),
        (FP8 | {"weight_scale_inv": ("F32", [2, 1])}, {}, ["weight_scale_inv", "is [2, 1]", "imply [1, 1]"]),
        (FP8 | {"weight_scale": ("F32", [1, SIDE])}, {}, ["is [1, 64]"]),
        (FP8 | {"weight_scale": ("F32", [8, 2])}, {"weight_block_size": [8, 32]}, ["8 x 32", "not supported"]),
        (FP8 | {"weight_scale": ("F32", [])}, {"quant_method": "hqq"}, ["'hqq' is not supported"]),
        (FP8 | {"weight_scale": ("F32", [])}, ROTATED, ["rotated"]),
        (FP8 | {"weight_scale_inv": ("F32", [])}, {"weight_scale_semantics": "inverse"}, ["divide"]),
        ({"weight": ("I8", SQUARE), "weight_scale": ("F32", [SIDE, 2])}, {}, ["imply [64, 1]"]),
        ({"weight": ("U8", [SIDE, 32]), "weight_scale": ("F8_E4M3", [SIDE, 4])}, {}, ["weight_scale_2", "missing"]),
        (
            {
                "weight_packed": ("I32", [SIDE, 7]),
                "weight_scale": ("F16", [SIDE, 1]),
                "weight_shape": np.int32(SQUARE),
            },
            {},
            ["do not have 2 to 8 bits"],
        ),
        (
            {
                "weight_packed": ("I32", [SIDE, 16]),
                "weight_scale": ("F16", [SIDE, 1]),
                "weight_shape": np.int32(SQUARE),
            },
            {"config_groups": {"all": {"weights": {"num_bits": 7}}}},
            ["implies 8 bits, but the config says 7"],
        ),
        (GPTQ, GPTQ_CONFIG | {"bits": "4"}, ["bits in the config must be a number, not a string"]),
        (GPTQ, GPTQ_CONFIG | {"sym": "false"}, ["sym in the config must be true or false"]),
        (GPTQ, {"quant_method": "gptq"}, ["implies 4 bits, but the config names none"]),
        (GPTQ | {"qweight": ("I32", [10, SIDE]), "qzeros": ("I32", [2, 10])}, GPTQ_CONFIG | {"bits": 5}, ["planes"]),
        (FP8 | {"weight_scale": ("F32", [2, 2])}, {"weight_block_size": "32x"}, ["two whole numbers"]),
        (GPTQ | {"g_idx": np.arange(SIDE, dtype=np.int32) % 2}, GPTQ_CONFIG, ["g_idx", "activation order"]),
        (GPTQ, GPTQ_CONFIG | {"checkpoint_format": "marlin"}, ["qweight", "gptq_v2"]),
        (GPTQ, {}, ["quant_method gptq"]),
        (GPTQ | {"qweight": ("I32", [24, SIDE])}, GPTQ_CONFIG, ["scales", "size is in doubt"]),
        (
            {"weight_packed": ("I32", [SIDE, 8]), "weight_scale": ("F16", [SIDE, 2])},
            {"config_groups": {"all": {"weights": {"num_bits": 4, "group_size": 32, "symmetric": False}}}},
            ["weight_zero_point", "missing"],
        ),
        (NIBBLES, {"quant_method": "auto-round", "extra_config": {"a": {"data_type": "mx_int"}}}, ["looks like MXFP4"]),
        (
            NIBBLES,
            {"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "int4"}}},
            ["looks like MXFP4"],
        ),
        (
            NIBBLES,
            {"quant_method": "auto-round", "rotation_config": {"block_size": 32}},
            ["rotation_config", "rotated"],
        ),
        (GPTQ, GPTQ_CONFIG | {"bits": 8}, ["qzeros", "implies 4 bits, but the config says 8"]),
        (GPTQ, GPTQ_CONFIG | {"sym": True}, ["qzeros", "sym is true"]),
        (GPTQ | {"qzeros": np.full((2, 8), 0x88888888, np.uint32)}, GPTQ_CONFIG | {"sym": False}, ["sym is false"]),
        (GPTQ, {"quant_method": "awq", "bits": 4, "version": "gemv"}, ["not 'awq gemv'"]),
        ({"weight": ("U8", [SIDE, 32]), "weight_scale": ("F16", [SIDE, 2])}, {}, ["probably 4-bit integers"]),
        ({"weight": ("U8", [SIDE, 32]), "weight_scale": ("F16", [SIDE, 1])}, {}, ["probably 4-bit integers"]),
    ],
)
def test_tensors_that_cannot_be_read_rightly_are_named(model, parts, quantization, causes):
    model.tensors = each_matrix(parts)
    model.config["quantization_config"] = quantization
    model.save().refuses(*causes)


@pytest.mark.parametrize(
    ("parts", "quantization", "name"),
    [
        (GPTQ, GPTQ_CONFIG | {"quant_method": "auto-round", "packing_format": "auto_round:gptq"}, "int4"),
        (
            FP8 | {"weight_scale_inv": ("F32", [2, 2])},
            {"quant_method": "fp8", "bits": 8, "group_size": [32, 32], "weight_block_size": [32, 32]},
            "fp8",
        ),
        (NVFP4, {"quant_method": "modelopt_fp4"}, "nvfp4"),
        (NVFP4, {"quant_method": "modelopt_mixed"}, "nvfp4"),
        (
            FP8 | {"weight_scale": ("F32", [2, 1])},
            {"config_groups": {"a": {"weights": {"block_structure": "32x64"}}}},
            "fp8",
        ),
    ],
)
def test_other_spellings_of_the_owners_are_read(model, parts, quantization, name):
    model.tensors = each_matrix(parts)
    model.config["quantization_config"] = quantization
    assert f" {name} " in hostmoe("inspect", model.save().folder).stdout


def test_the_index_decides_which_file_a_tensor_comes_from(model):
    replaced = name_of("2.down_proj.weight")
    index = json.loads((model.save().folder / INDEX).read_text())
    model.tensors[replaced] = -model.tensors[replaced]
    stale = {name_of("0.up_proj.weight"): ("F32", [1]), name_of("0.up_proj.weight_scale"): ("F32", [1])}
    write_shard(model.folder / "overlay.safetensors", {replaced: model.tensors[replaced]} | stale)
    index["weight_map"][replaced] = "overlay.safetensors"
    (model.folder / INDEX).write_text(json.dumps(index))
    model.check()
    # What the index has forgotten still belongs to the matrix beside it.
    forgotten = {name_of("2.down_proj.gain"): ("F32", [1])}
    write_shard(model.folder / "overlay.safetensors", {replaced: model.tensors[replaced]} | forgotten)
    model.refuses("down_proj.gain", "no place")


def test_shards_need_no_index(model):
    (model.save().folder / INDEX).unlink()
    (model.folder / "._model.safetensors").write_text("macOS's notes on a file")
    model.check()
    write_shard(model.folder / "old.safetensors", model.tensors)
    model.refuses("the same thing")


@pytest.mark.parametrize("shard", ["consolidated.safetensors", "consolidated-00001-of-00001.safetensors"])
def test_mistrals_own_folder(model, shard):
    def native(name):
        for ours, theirs in {"model.": "", "mlp.": "", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}.items():
            name = name.replace(ours, theirs)
        return name

    params = {"dim": SIDE, "moe": {"num_experts": EXPERTS, "num_experts_per_tok": 2}}
    (model.save().folder / "params.json").write_text(json.dumps(params))
    model.tensors = {name: -values for name, values in model.tensors.items()}
    write_shard(model.folder / shard, {native(name): values for name, values in model.tensors.items()})
    model.check(path=model.folder / shard)
    for file in model.shards:
        file.unlink()
    model.check()
    (model.folder / "config.json").unlink()
    assert json.loads(hostmoe("inspect", model.folder, "--json").stdout)["top_k"] == 2
    (model.folder / "params.json").write_text(json.dumps(params | {"dim": 32}))
    model.refuses("params.json says 32")


@pytest.mark.parametrize(
    ("config", "limit"),
    [
        ({"model_type": "deepseek_v41", "text_config": {"model_type": "deepseek_v41_text", "swiglu_limit": 9}}, 9),
        ({"model_type": "deepseek_v41"}, 10),
        ({"model_type": "mimo_v2"}, 0),
        ({"model_type": "inkling_mm_model", "text_config": {}}, 0),
        ({"model_type": "exaone_moe", "swiglu_limits": [0, 7]}, 7),
        ({"model_type": "novel", "architectures": ["DeepseekV4ForCausalLM"]}, 10),
        ({"model_type": "qwen3_moe", "architectures": ["DeepseekV4ForCausalLM"]}, 0),
    ],
)
def test_families_under_their_published_names(model, config, limit):
    model.config = config
    (group,) = json.loads(hostmoe("inspect", model.save().folder, "--json").stdout)["groups"]
    assert (group["activation"], group["limit"]) == ("swiglu", limit)


@pytest.mark.parametrize(
    ("config", "first", "second", "axis"),
    [
        ({"model_type": "iquest_q1"}, "fc", "proj", 1),
        ({"model_type": "inkling_model"}, "w13_weight", "w2_weight", 2),
        ({"model_type": "inkling_model", "inference_moe_w13_interleaved": False}, "w13_weight", "w2_weight", 1),
    ],
)
def test_merged_stacks_have_halves_or_alternate(model, config, first, second, axis):
    separate = model.tensors
    gate, up, down = (
        np.stack([separate[name_of(f"{expert}.{kind}_proj.weight")] for expert in range(EXPERTS)])
        for kind in ("gate", "up", "down")
    )
    model.config = config
    model.tensors = {name_of(first): np.stack([gate, up], axis).reshape(EXPERTS, -1, SIDE), name_of(second): down}
    model.save().tensors = separate
    model.check()


@pytest.mark.parametrize("setting", [{"zero_expert_num": "2"}, {"moe_apply_router_weight_on_input": "true"}])
def test_a_setting_in_quotes_is_not_passed_over(model, setting):
    model.config |= setting
    model.save().refuses("config.json", *setting, "must be")


def test_an_mlx_folder_is_named_as_such(model):
    model.tensors = {"model.layers.1.mlp.switch_mlp.up_proj.scales": ("F16", [EXPERTS, SIDE, 1])}
    model.save().refuses("MLX", "GGUF")


@pytest.mark.parametrize(
    ("config", "limit"), [({"model_type": "deepseek_v4"}, 10), ({"model_type": "novel", "swiglu_limits": [0, 7]}, 7)]
)
def test_a_stated_activation_keeps_the_files_limit(model, config, limit):
    model.config |= config
    result = hostmoe("inspect", model.save().folder, "--json", "--activation", "swiglu")
    assert (json.loads(result.stdout)["groups"][0]["limit"], result.stderr.count("activation")) == (limit, 0)
    assert "does not fit the stated kind" in model.run("--activation", "geglu", status=1).stderr


def test_a_stated_limit_wins_and_a_malformed_one_must_be_stated(model):
    model.config["model_type"] = "deepseek_v4"
    assert "which has the limit 10" in model.save().run("--activation", "swiglu", "--limit", "inf").stderr
    assert "warning" not in model.run("--activation", "swiglu", "--limit", 10).stderr
    model.config["swiglu_limit"] = "10"
    assert "malformed" in model.save().run("--activation", "swiglu", status=1).stderr


def test_the_id_of_an_expert_that_computes_nothing_is_not_dropped(model):
    save_file(model.call | {"expert_ids": np.array([[0, EXPERTS], [1, 2]])}, model.root / "in")
    model.save().run()
    model.config |= {"model_type": "longcat_flash", "zero_expert_num": 2}
    assert "no expert with weights" in model.save().run(status=1).stderr


def test_counts_may_differ_by_layer(model):
    model.config["block_configs"] = [{"num_local_experts": 8}, {"num_local_experts": EXPERTS}]
    model.config["num_experts"] = 8
    model.save().check()
    model.config["block_configs"].reverse()
    model.save().refuses("config.json says 8")


def test_gpt_oss_split_by_an_unknown_tool_is_refused(model):
    model.config["model_type"] = "gpt_oss"
    model.save().refuses("up_proj.weight", "alternates")


def test_a_file_beside_the_model_does_not_stand_for_it(model):
    write_shard(model.save().folder / "adapter.safetensors", model.tensors)
    model.refuses("adapter.safetensors", "nor a shard", path=model.folder / "adapter.safetensors")


def test_too_many_layers_are_refused(model):
    model.tensors = {name_of("up_proj", layer): ("F32", [1]) for layer in range(1025)}
    model.save().refuses("the limit is 1024")


def test_gptq_may_keep_its_settings_in_a_file_of_its_own(model):
    model.tensors = each_matrix(GPTQ)
    (model.folder / "quantize_config.json").write_text('{"bits": 4, "group_size": 32}')
    assert " int4 " in hostmoe("inspect", model.save().folder).stdout


def test_experts_must_be_complete_and_alike(model):
    model.config["num_experts"] = 4
    model.save().refuses("3 experts", "config.json says 4")
    model.config["num_experts"] = 3
    model.tensors[name_of("1.up_proj.weight")] = ("F16", SQUARE)
    model.save().refuses("1.up_proj.weight", "differs")
    model.tensors[name_of("1.w3.weight")] = ("F16", SQUARE)
    model.save().refuses("the same thing")
    del model.tensors[name_of("1.w3.weight")], model.tensors[name_of("1.up_proj.weight")]
    model.save().refuses("expert 1's up_proj is missing")


def test_inspect_reads_few_weights_and_tells_what_does_not_fit(model):
    """2.5 TB of holes: reading them would outlast the time-out."""
    model.config = {"model_type": "deepseek_v4"}
    stacks = {"gate_up_proj": ("BF16", [65536, 2048, 1024]), "down_proj": ("F16", [65536, 1024, 1024])}
    model.tensors = {name_of(rest, layer): stacks[rest] for layer in (1, 2, 3, 5, 6, 7) for rest in stacks}
    size = 65536 * 3 * 1024 * 1024 * 2
    text = hostmoe("inspect", model.save().folder).stdout
    assert all(words in text for words in ["bf16/bf16/f16", "swiglu to 10", "1-3,5-7", "in place", "--top-k"])
    options = ["--json", "--top-k", 2, "--quantize", 8, "--leave-out", "0-16383"]
    report = json.loads(hostmoe("inspect", model.folder, *options).stdout)
    assert report["memory_bytes"] == 6 * size * 17 // 32 * 3 // 4
    assert report["groups"][0]["layers"] == [1, 2, 3, 5, 6, 7]
    assert report["tokens_per_s"] > 0
    assert is_in_memory(model.folder) or report["tokens_per_s_from_disk"] > 0
    assert report["fits"] is False
    load = ["bench", "--load", "--checkpoint", model.folder]
    assert "GB of memory are free" in hostmoe(*load, "--layout", "packed", status=1).stderr
    assert "computed in place" in hostmoe(*load).stderr


def test_inspect_lists_the_layers_that_it_would_refuse(model):
    model.tensors[name_of("odd", layer=2)] = ("F32", [1])
    result = hostmoe("inspect", model.save().folder, "--json", status=1)
    report = json.loads(result.stdout)
    assert [entry["layer"] for entry in report["refused"]] == [2]
    assert (report["groups"][0]["layers"], report["memory_bytes"]) == ([1], EXPERTS * 3 * SIDE * SIDE * 4)
    assert "1 of 2 layers cannot run" in result.stderr


def test_a_bar_is_drawn_on_a_terminal_alone(model):
    model.tensors |= {name.replace("layers.1", "layers.2"): tensor for name, tensor in model.tensors.items()}
    arguments = ["bench", "--load", "--json", "--checkpoint", model.save().folder]
    result = hostmoe(*arguments)
    assert json.loads(result.stdout)["weight_bytes"] == 2 * EXPERTS * 3 * SIDE * SIDE * 4
    assert "loading" not in result.stderr
    ours, theirs = pty.openpty()
    subprocess.run([os.environ["HOSTMOE"], *arguments], stderr=theirs, check=True)
    assert b"[###############               ] 1 of 2" in os.read(ours, 4096)
