"""`hostmoe plan` on whole and unfinished files, presets and described machines."""

import json
import math
import os
import shlex

import gguf
import numpy as np
import pytest
from cli_test import TYPES, hostmoe
from unfinished import config_copy, cut_copy

GB = 10**9
# Qwen3-235B-A22B's, which has 235.1 billion weights.
LARGE = {
    "model_type": "qwen3_moe",
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "moe_intermediate_size": 1536,
    "num_hidden_layers": 94,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "torch_dtype": "bfloat16",
}
LARGE_EXPERTS = 94 * 128 * 3 * 4096 * 1536
SMALL = LARGE | {"hidden_size": 256, "moe_intermediate_size": 256, "num_hidden_layers": 4, "vocab_size": 512}


def plan(*arguments):
    return json.loads(hostmoe("plan", "--json", *arguments).stdout)


def sizes(*arguments):
    """On a machine without memory nothing can run, so nothing is timed."""
    return plan(*arguments, "--ram", 0, "--vram", 0)


def loaded_bytes(model):
    return json.loads(hostmoe("bench", "--load", "--checkpoint", model, "--json").stdout)["weight_bytes"]


def folder_with(folder, config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_gguf(path, architecture, tensors, settings=None, **options):
    """Each tensor is a type and a shape, and holds zeros."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    writer.add_expert_used_count(2)
    for key, value in (settings or {}).items():
        writer.add_uint32(f"{architecture}.{key}", value)
    for name, (kind, shape) in tensors.items():
        writer.add_tensor(name, np.zeros(gguf.quant_shape_to_byte_shape(shape, kind), np.uint8), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def stacks(layers, gate, up, down, width=256):
    kinds = {"gate": (gate, (8, width, 512)), "up": (up, (8, width, 512)), "down": (down, (8, 512, width))}
    return {
        f"blk.{layer}.ffn_{name}_exps.weight": tensor
        for layer in layers
        for name, tensor in kinds.items()
        if tensor[0] is not None
    }


def bytes_of(tensors):
    return sum(math.prod(gguf.quant_shape_to_byte_shape(shape, kind)) for kind, shape in tensors.values())


BIASES = {f"blk.0.ffn_{name}_exps.bias": (TYPES.F32, (8, 512)) for name in ("gate", "up", "down")}
GGUF_FAMILIES = {
    "qwen3moe": stacks([0], *[TYPES.Q4_K] * 3) | stacks([1], TYPES.Q4_K, TYPES.Q4_K, TYPES.Q6_K),
    "deepseek2": stacks([1, 2], TYPES.IQ2_XXS, TYPES.IQ2_XXS, TYPES.IQ3_S),
    "gpt-oss": stacks([0], *[TYPES.MXFP4] * 3, width=512) | BIASES,
    "glm4moe": stacks([1, 2], TYPES.Q4_K, TYPES.Q4_K, TYPES.Q8_0, width=352),
    "nemotron_h_moe": stacks([1, 3], None, TYPES.Q5_0, TYPES.BF16),
    "a_later_family": stacks([0], *[TYPES.Q8_0] * 3),
}


@pytest.mark.parametrize("architecture", GGUF_FAMILIES)
def test_a_gguf_file_gives_the_bytes_of_a_load_also_when_it_is_cut(tmp_path, architecture):
    others = {"token_embd.weight": (TYPES.Q8_0, (64, 512)), "blk.0.attn_k.weight": (TYPES.Q4_K, (96, 512))}
    whole = write_gguf(tmp_path / "model.gguf", architecture, others | GGUF_FAMILIES[architecture])
    activation = ["--activation", "swiglu"] if architecture == "a_later_family" else []
    load = hostmoe("bench", "--load", "--checkpoint", whole, "--json", "--layout", "packed", *activation)
    inspected = json.loads(hostmoe("inspect", whole, "--json", *activation).stdout)
    for model, basis in [(whole, "files"), (cut_copy(whole, tmp_path / "cut"), "headers")]:
        report = sizes(model)
        assert report["basis"] == basis
        assert report["expert_bytes"] == pytest.approx(json.loads(load.stdout)["weight_bytes"], rel=0.02)
        assert report["expert_bytes"] == inspected["memory_bytes"]
        assert report["other_bytes"] == bytes_of(others)


def test_widening_is_counted_as_a_load_takes_it(tmp_path, monkeypatch):
    model = write_gguf(tmp_path / "model.gguf", "deepseek2", GGUF_FAMILIES["deepseek2"])
    packed = sizes(model)["expert_bytes"]
    monkeypatch.setenv("HOSTMOE_LAYOUT", "widened")
    report = plan(model, "--vram", 0)
    assert packed < report["expert_bytes"] == pytest.approx(loaded_bytes(model), rel=0.02)
    assert report["host"]["layouts"] == {"widened": 2}
    assert report["commands"]["llama.cpp"].startswith("HOSTMOE_LAYOUT=widened hostmoe exec")


def test_a_cut_file_can_be_planned_but_never_loaded(tmp_path):
    cut = cut_copy(write_gguf(tmp_path / "model.gguf", "qwen3moe", GGUF_FAMILIES["qwen3moe"]), tmp_path / "cut")
    assert plan(cut)["estimates"]["decode_tokens_per_s"] > 0
    for command in (["inspect", cut], ["bench", "--checkpoint", cut]):
        assert "truncated" in hostmoe(*command, status=1).stderr
    cut.write_bytes(cut.read_bytes()[:100])
    assert "truncated within its GGUF header" in hostmoe("plan", cut, status=1).stderr


def test_a_split_model_needs_the_header_of_each_part(tmp_path):
    write_gguf(tmp_path / "model.gguf", "qwen3moe", GGUF_FAMILIES["qwen3moe"], split_max_tensors=4)
    first, second = sorted(tmp_path.glob("*.gguf"))
    whole = sizes(second)["expert_bytes"]
    for part in (first, second):
        os.truncate(part, 2000)
    report = plan(second, "--vram", 0)
    assert report["expert_bytes"] == whole == bytes_of(GGUF_FAMILIES["qwen3moe"])
    assert str(first) in report["commands"]["llama.cpp"]
    second.unlink()
    assert f"{second}: it is missing: the header of every part" in hostmoe("plan", first, status=1).stderr


def test_the_context_counts_only_layers_that_keep_it_and_drafts_count_for_nothing(tmp_path):
    rows = {"0.attn_k": 64, "0.attn_v": 32, "1.attn_kv_a_mqa": 40, "2.attn_k": 64, "2.ssm_out": 8, "3.attn_k": 64}
    others = {f"blk.{name}.weight": (TYPES.F32, (count, 512)) for name, count in rows.items()}
    settings = {"block_count": 4, "nextn_predict_layers": 1, "context_length": 1000}
    model = write_gguf(tmp_path / "model.gguf", "glm4moe", others | stacks([2, 3], *[TYPES.Q8_0] * 3), settings)
    report = sizes(model)
    assert (report["context"], report["context_bytes"]) == (1000, 1000 * 2 * (64 + 32 + 40))
    assert (report["layers"], report["other_bytes"]) == (1, bytes_of(others) - 64 * 512 * 4)


def test_a_config_alone_gives_the_whole_models_size(tmp_path):
    report = sizes(folder_with(tmp_path, LARGE) / "config.json", "--context", 1000)
    assert (report["basis"], report["expert_bytes"]) == ("settings", 2 * LARGE_EXPERTS)
    assert report["expert_bytes"] + report["other_bytes"] == pytest.approx(2 * 235.1e9, rel=0.001)
    assert report["context_bytes"] == 1000 * 94 * 4 * 128 * 2 * 2


@pytest.mark.parametrize("leftover", ["index", "one shard", "pointer", "empty", "broken link"])
def test_a_folder_whose_download_has_hardly_begun_counts_as_its_config(tmp_path, leftover):
    shard = folder_with(tmp_path, LARGE) / "model.safetensors"
    if leftover == "index":
        (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "model-1-of-2.safetensors"}}')
    elif leftover == "one shard":
        (tmp_path / "model-00001-of-00002.safetensors").write_bytes(b"x" * 100)
    elif leftover == "broken link":
        shard.symlink_to("nowhere")
    else:
        shard.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n" if leftover == "pointer" else "")
    assert sizes(tmp_path)["expert_bytes"] == 2 * LARGE_EXPERTS


@pytest.mark.parametrize(
    ("settings", "layers"),
    [
        ({"first_k_dense_replace": 3, "moe_layer_freq": 1, "num_nextn_predict_layers": 1}, 91),
        ({"moe_layer_freq": [0, 0] + [1] * 92}, 92),
        ({"decoder_sparse_step": 2, "mlp_only_layers": [1]}, 46),
        ({"moe_layers_enum": "3,4,15"}, 3),
        ({"hybrid_override_pattern": "ME*E-", "num_hidden_layers": 5}, 2),
        ({"expert_layer_period": 2, "expert_layer_offset": 1}, 47),
    ],
)
def test_published_configs_say_in_many_ways_which_layers_have_experts(tmp_path, settings, layers):
    assert sizes(folder_with(tmp_path, LARGE | settings))["layers"] == layers


def test_mistrals_params_do_in_place_of_a_config(tmp_path):
    moe = {"num_experts": 128, "num_experts_per_tok": 4, "expert_hidden_dim": 4096, "first_k_dense_replace": 3}
    (tmp_path / "params.json").write_text(json.dumps({"dim": 7168, "n_layers": 61, "hidden_dim": 16384, "moe": moe}))
    assert sizes(tmp_path)["expert_bytes"] == 58 * 128 * 3 * 7168 * 4096 * 2


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"num_experts": None}, "dense"),
        ({"num_hidden_layers": "94"}, "num_hidden_layers must be a number"),
        ({"num_hidden_layers": 10**9}, "the limit is"),
        ({"moe_intermediate_size": None, "intermediate_size": None}, "does not state the experts' sizes"),
        ({"num_experts_per_tok": None}, "--top-k"),
        ({"num_experts": 65536, "hidden_size": 262144}, "the rows of all experts"),
        ({"model_type": "dbrx"}, "not supported"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4, "desc_act": True}}, "activation order"),
    ],
)
def test_a_config_that_cannot_be_planned_names_the_cause(tmp_path, settings, cause):
    result = hostmoe("plan", folder_with(tmp_path, LARGE | settings), status=1)
    assert cause in result.stderr
    assert result.stdout == ""


def test_the_gpu_makes_a_model_fit_that_the_memory_alone_would_not():
    machine = ["qwen3-235b-a22b", "--ram", "128GB", "--cores", 16]
    alone, beside = plan(*machine, "--vram", 0), plan(*machine, "--vram", "24GB")
    assert alone["expert_bytes"] == beside["expert_bytes"] == LARGE_EXPERTS * 144 // 256
    assert (alone["fits"], alone["estimates"]["from_disk"], beside["fits"]) == (False, True, True)
    assert beside["gpu"]["expert_layers"] > 0
    assert beside["gpu"]["bytes"] < 24 * GB
    assert beside["host"]["layouts"] == {"in_place": 94 - beside["gpu"]["expert_layers"]}
    total = beside["expert_bytes"] + beside["other_bytes"] + beside["context_bytes"]
    assert beside["gpu"]["bytes"] + beside["host"]["bytes"] - beside["host"]["extra_bytes"] == pytest.approx(total)
    # No CPU beats the memory that was described.
    slow = plan(*machine, "--vram", 0, "--bandwidth", 1)["estimates"]["experts_tokens_per_s"]
    assert slow <= 1.001 * GB / (alone["expert_bytes"] * 8 / 128)


def test_every_smaller_format_that_is_named_fits_when_it_is_planned(tmp_path):
    machine = [folder_with(tmp_path, SMALL), "--ram", "80MB", "--vram", 0, "--context", 16]
    report = plan(*machine)
    assert not report["fits"]
    names = [(each["format"], each["quantize"]) for each in report["smaller_formats"]]
    assert ("q8_0", None) not in names
    for each in report["smaller_formats"]:
        again = plan(
            *machine, *(["--quantize", each["quantize"]] if each["quantize"] else ["--format", each["format"]])
        )
        assert (again["fits"], again["expert_bytes"]) == (True, each["expert_bytes"])
    assert not plan(*machine, "--format", "q8_0")["fits"]
    assert "plan again with --format" in hostmoe("plan", *machine).stdout


def test_rounding_at_the_load_is_offered_first_and_reaches_the_commands(tmp_path):
    machine = [folder_with(tmp_path, SMALL), "--ram", "120MB", "--vram", "24GB"]
    assert plan(*machine)["smaller_formats"][0] == {"format": "q8_0", "expert_bytes": 106954752, "quantize": 8}
    commands = plan(*machine, "--quantize", 8)["commands"]
    assert list(commands) == ["vllm", "sglang", "transformers"]
    assert all(line.startswith("HOSTMOE_QUANTIZE=8 ") for line in commands.values())


def test_a_gpu_that_is_too_small_shortens_the_context_and_then_leaves_only_llama_cpp(tmp_path):
    model = [folder_with(tmp_path, LARGE), "--ram", "1TB"]
    assert plan(*model, "--vram", "24GB")["context"] == 16384
    report = plan(*model, "--vram", "8GB")
    assert (report["fits"], report["commands"], report["estimates"]) == (False, {}, None)
    assert report["smaller_formats"][0]["quantize"] is None


def test_the_runtime_needs_memory_too(tmp_path):
    """In 4 bits these experts take 127.7 GB."""
    model = [folder_with(tmp_path, LARGE), "--vram", "24GB", "--quantize", 4]
    assert not plan(*model, "--ram", "128GB")["fits"]
    assert plan(*model, "--ram", "134GB")["fits"]


def test_a_model_that_the_gpu_holds_needs_no_hostmoe():
    assert plan("gpt-oss-20b", "--vram", "24GB")["fits_on_gpu_alone"]
    assert "without hostmoe" in hostmoe("plan", "GPT-OSS-20B", "--vram", "24GB").stdout


def test_only_runtimes_that_can_serve_the_model_get_a_command(tmp_path):
    for model_type, absent in [("gemma4_text", "sglang"), ("llama4_text", "transformers"), ("inkling_text", "vllm")]:
        commands = plan(folder_with(tmp_path, SMALL | {"model_type": model_type}))["commands"]
        assert {"vllm", "sglang", "transformers"} - {*commands} == {absent}
    # In floats, the rest of this model would exceed the GPU.
    fp8 = folder_with(tmp_path, LARGE | {"quantization_config": {"quant_method": "fp8"}})
    assert list(plan(fp8, "--ram", "1TB", "--vram", "16GB")["commands"]) == ["vllm", "sglang"]
    assert "limit of 40960" in hostmoe("plan", fp8, "--context", 50000, status=1).stderr


def test_llama_cpp_sends_prompts_to_the_gpu_only_where_the_cpu_is_slower():
    model = ["qwen3-30b-a3b", "--vram", "8GB", "--bandwidth", 100000]
    few = plan(*model, "--ram", "64GB", "--threads", 1, "--isa", "portable")["commands"]["llama.cpp"]
    assert few.endswith(" -ub 2048")
    assert "CACHE_RAM" not in few
    many = plan(*model, "--ram", "16GB", "--cores", 4096)["commands"]["llama.cpp"]
    assert many.endswith(" --no-op-offload")
    assert many.startswith("LLAMA_ARG_CACHE_RAM=")


def test_a_layout_that_is_named_beside_a_gpu_is_a_second_copy():
    report = plan("qwen3-30b-a3b", "--ram", "20GB", "--vram", "8GB", "--layout", "packed")
    assert set(report["host"]["layouts"]) == {"packed", "in_place"}
    assert 18.5 * GB < report["host"]["bytes"] <= 19 * GB


def test_the_context_shrinks_as_llama_cpps_own_would_to_keep_all_on_the_gpu():
    report = plan("qwen3-30b-a3b", "--ram", "32GB", "--vram", "20GiB")
    assert (report["fits_on_gpu_alone"], report["context"]) == (True, 8192)


def test_the_context_of_unusual_layers(tmp_path):
    def context_bytes(architecture, rows, settings):
        others = {f"blk.0.attn_{name}.weight": (TYPES.F32, (count, 32)) for name, count in rows.items()}
        settings = {f"attention.{key}": value for key, value in settings.items()}
        model = write_gguf(tmp_path / "m.gguf", architecture, others | stacks([0], *[TYPES.Q8_0] * 3), settings)
        return sizes(model, "--context", 10000)["context_bytes"]

    unsplit = {"head_count_kv": 128, "key_length": 192, "value_length": 128}
    assert context_bytes("deepseek2", {"kv_a_mqa": 576, "kv_b": 8}, unsplit) == 10000 * 2 * 128 * 320
    assert context_bytes("gemma4", {"k": 64}, {}) == 10000 * 2 * 128
    assert context_bytes("gpt-oss", {"k": 64, "v": 64}, {"sliding_window": 128}) == (4 * 128 + 2048) * 2 * 128
    compressed = {"o_lora_rank": 8, "compress_ratios": [0, 4, 128, 4], "sliding_window": 128}
    report = sizes(folder_with(tmp_path, SMALL | compressed), "--context", 12800)
    assert report["context_bytes"] == 2 * 128 * (3200 + 100 + 3200 + 4 * (4 * 128 + 2048))


def test_the_text_ends_with_commands_that_a_shell_reads_back(tmp_path):
    model = config_copy(folder_with(tmp_path / "whole", SMALL), tmp_path / "it's $HOME; é")
    text = hostmoe("plan", model, "--threads", 1).stdout
    assert "Estimated tokens a second" in text
    for line in text.splitlines()[-3:]:
        assert {"HOSTMOE_THREADS=1", str(model)} < set(shlex.split(line))


def test_the_gpu_here_is_asked_for_its_free_memory(monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", os.path.dirname(os.environ["SIMULATED_DRIVER"]))
    assert plan("gpt-oss-20b")["vram_bytes"] == 20 << 30


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("plan", 2, "model"),
        ("plan gpt-9", 1, "qwen3-30b-a3b"),
        ("plan some/name", 1, "pip installs"),
        ("plan glm-5 --ram 128", 2, "unit"),
        ("plan glm-5 --vram -1GB", 2, "--vram"),
        ("plan glm-5 --cores 0", 2, "--cores"),
        ("plan glm-5 --format int4", 1, "GGUF"),
        ("plan glm-5 --format bf16 --quantize 4", 1, "--format in place of"),
        ("plan glm-5 --format UD-IQ3_XXS", 2, "did you mean iq3_xxs?"),
        ("bench --format Q4_K_M", 2, "did you mean q4_k?"),
        ("compare", 2, "give a command"),
        ("compare --rounds 0 a.gguf", 2, "--rounds"),
    ],
)
def test_bad_arguments(arguments, status, cause):
    result = hostmoe(*arguments.split(), status=status)
    assert cause in result.stderr
    assert result.stdout == ""
