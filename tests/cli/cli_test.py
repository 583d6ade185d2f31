"""The command as a user runs it, on files written by the formats' own Python packages."""

import json
import os
import subprocess

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

HIDDEN, INTERMEDIATE, EXPERTS, TOP_K, TOKENS = 64, 96, 4, 2, 5
TYPES = gguf.GGMLQuantizationType


def hostmoe(*arguments, prefix=(), status=0):
    command = [*prefix, os.environ["HOSTMOE"], *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert result.returncode == status, result.stderr
    return result


@pytest.fixture
def model(tmp_path):
    """A GGUF file with experts in layer 1, and their decoded weights."""
    random = np.random.default_rng(1)
    path = tmp_path / "my modèle.gguf"
    writer = gguf.GGUFWriter(path, "qwen3moe")
    writer.add_expert_used_count(TOP_K)
    writer.add_token_list(["a", "b"])
    writer.add_custom_alignment(64)
    weights = {}
    for name, kind, shape in [
        ("gate", TYPES.Q8_0, (INTERMEDIATE, HIDDEN)),
        ("up", TYPES.BF16, (INTERMEDIATE, HIDDEN)),
        ("down", TYPES.MXFP4, (HIDDEN, INTERMEDIATE)),
    ]:
        data = gguf.quantize(random.normal(0, 0.1, (EXPERTS, *shape)).astype(np.float32), kind)
        writer.add_tensor(f"blk.1.ffn_{name}_exps.weight", data, raw_dtype=kind)
        weights[name] = gguf.dequantize(data, kind).astype(np.float64)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path, weights


@pytest.fixture
def call():
    random = np.random.default_rng(2)
    return {
        "hidden_states": random.normal(size=(TOKENS, HIDDEN)).astype(np.float16),
        "expert_ids": np.array([[0, 3], [2, -1], [EXPERTS, 1], [1, 1], [3, 2]], dtype=np.int64),
        "router_weights": random.uniform(size=(TOKENS, TOP_K)).astype(np.float32),
    }


def reference(weights, call):
    output = np.zeros((TOKENS, HIDDEN))
    for (token, slot), expert in np.ndenumerate(call["expert_ids"]):
        if 0 <= expert < EXPERTS:
            gate, up = (weights[name][expert] @ call["hidden_states"][token] for name in ("gate", "up"))
            output[token] += call["router_weights"][token, slot] * (
                weights["down"][expert] @ (gate / (1 + np.exp(-gate)) * up)
            )
    return output


def run(path, call, *options, status=0, output="out.safetensors"):
    source, target = path.parent / "in.safetensors", path.parent / output
    if isinstance(call, bytes):
        source.write_bytes(call)
    else:
        save_file(call, source, metadata={"from": "a test"})
    before = {file: file.read_bytes() for file in path.parent.iterdir()}
    result = hostmoe("run", path, "--layer", 1, "--input", source, "--output", target, *options, status=status)
    if status == 0:
        return load_file(target)["output"]
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == before
    return result.stderr


@pytest.mark.parametrize(
    ("options", "limit"),
    [([], 0.02), (["--precise", "--threads", 3], 1e-5), (["--precise", "--kernels", "onednn"], 1e-5)],
)
def test_run_matches_numpy(model, call, options, limit):
    output, expected = run(model[0], call, *options), reference(model[1], call)
    assert output.dtype == np.float32
    assert np.linalg.norm(output - expected) <= limit * np.linalg.norm(expected)


def test_run_takes_no_tokens(model, call):
    assert run(model[0], {name: array[:0] for name, array in call.items()}).shape == (0, HIDDEN)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("expert_ids", None, "no tensor 'expert_ids'"),
        ("expert_ids", np.full((TOKENS, TOP_K), 9, np.int32), "expert_ids[0][0] is 9"),
        ("expert_ids", np.zeros((TOKENS, TOP_K), np.float32), "I32 or I64"),
        ("expert_ids", np.zeros((TOKENS + 1, TOP_K), np.int32), "6 rows"),
        ("hidden_states", np.zeros((TOKENS, 32), np.float32), "hidden size is 64"),
        ("hidden_states", np.zeros(HIDDEN, np.float32), "must be a matrix"),
        ("hidden_states", np.zeros((TOKENS, HIDDEN)), "is F64"),
        ("router_weights", np.zeros((TOKENS, 3), np.float32), "router_weights is [5, 3]"),
    ],
)
def test_run_names_a_bad_tensor(model, call, name, value, cause):
    call[name] = value
    assert cause in run(model[0], {key: array for key, array in call.items() if array is not None}, status=1)


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ("[1]", "not a JSON object"),
        ('{"x": 1}', "no 'dtype'"),
        ('{"x": {"dtype": "F32", "shape": [-1], "data_offsets": [0, 0]}}', "whole numbers"),
        ('{"x": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}}', "truncated"),
        ('{"x": {"dtype": "F32", "shape": [2], "data_offsets": [0, 0]}}', "needs 8 bytes"),
        ('{"x": {"dtype": "F32", "shape": [4294967296, 4294967296], "data_offsets": [0, 0]}}', "large"),
    ],
)
def test_run_names_a_bad_header(model, header, cause):
    assert cause in run(model[0], len(header).to_bytes(8, "little") + header.encode(), status=1)


def test_run_harms_no_file(model, call):
    assert "would overwrite" in run(model[0], call, output=model[0].name, status=1)
    assert "cannot write" in run(model[0], call, output="no/such/folder", status=1)
    (model[0].parent / "out.safetensors").write_bytes(b"an earlier result")
    assert "not a safetensors file" in run(model[0], b"hello, this is text", status=1)


def test_run_writes_through_a_link_and_keeps_permissions(model, call):
    real, link = model[0].parent / "real", model[0].parent / "out.safetensors"
    link.symlink_to(real.name)
    save_file(call, model[0].parent / "call")
    hostmoe("run", model[0], "--layer", 1, "--input", model[0].parent / "call", "--output", link)
    real.chmod(0o600)
    run(model[0], call)
    assert link.is_symlink()
    assert real.stat().st_mode & 0o777 == 0o600


def test_run_leaves_a_loop_of_links_alone(model, call):
    link = model[0].parent / "loop"
    link.symlink_to(link.name)
    save_file(call, link.parent / "call")
    result = hostmoe("run", model[0], "--layer", 1, "--input", link.parent / "call", "--output", link, status=1)
    assert "loop of symbolic links" in result.stderr
    assert link.is_symlink()


def test_numbers_are_decimal_and_values_not_empty(model):
    assert "layer 10 has" in hostmoe("bench", "--checkpoint", model[0], "--layer", "010", status=1).stderr
    assert "empty" in hostmoe("bench", "--checkpoint", model[0], "--layer", "", status=2).stderr
    assert "empty" in hostmoe("bench", "--checkpoint", "", status=2).stderr


def test_bench_json_is_consistent():
    options = ["--shape", "512,256,16,4", "--format", "Q6_K", "--tokens", "1,8", "--threads", 2, "--seconds", 0.05]
    lines = [json.loads(line) for line in hostmoe("bench", *options, "--json").stdout.splitlines()]
    assert [line["tokens"] for line in lines] == [1, 8]
    for line in lines:
        assert line["gflop_per_s"] * line["median_us"] * 1e3 == pytest.approx(6 * 512 * 256 * 4 * line["tokens"])
        assert 0 < line["error"] < 0.03
        shares = line["weight_gb_per_s"] / line["read_gb_per_s"], line["gflop_per_s"] / line["peak_gflop_per_s"]
        assert line["limit_share"] == pytest.approx(max(shares))
        assert line["limit_share"] < 1.1 or not line["steady"]
    assert lines[0]["weight_gb_per_s"] * lines[0]["median_us"] * 1e3 == pytest.approx(4 * 3 * 512 * 210)


def test_bench_names_the_format_that_is_held():
    options = ["--shape", "512,512,32,2", "--format", "bf16", "--down-format", "q6_k", "--quantize", 4, "--tokens", 1]
    assert "q4_0/q4_0/q6_k from bf16/bf16/q6_k" in hostmoe("bench", *options, "--seconds", 0).stdout


def test_bench_runs_and_reports_what_the_environment_asks_for(monkeypatch):
    monkeypatch.setenv("HOSTMOE_QUANTIZE", "4")
    options = ["--shape", "512,512,32,2", "--format", "bf16", "--tokens", 1, "--seconds", 0]
    result = hostmoe("bench", *options)
    assert "q4_0 from bf16" in result.stdout
    assert "the environment has HOSTMOE_QUANTIZE=4" in result.stderr
    result = hostmoe("bench", *options, "--layout", "In-Place")
    assert "q4_0" not in result.stdout
    assert "passed over HOSTMOE_QUANTIZE=4" in result.stderr


def test_inspect_counts_the_memory_of_the_environments_layout(model, monkeypatch):
    def memory(*options):
        return json.loads(hostmoe("inspect", model[0], "--json", *options).stdout)["memory_bytes"]

    packed = memory()
    monkeypatch.setenv("HOSTMOE_LAYOUT", "in_place")
    assert (memory(), memory("--layout", "packed")) == (0, packed)
    assert "the environment has HOSTMOE_LAYOUT=in_place" in hostmoe("info").stdout


@pytest.mark.parametrize(
    ("name", "value", "asked", "default"),
    [
        ("HOSTMOE_PRECISE", "1", ["--precise"], ["--no-precise"]),
        ("HOSTMOE_KERNELS", "onednn", ["--kernels", "onednn"], ["--kernels", "auto"]),
        ("HOSTMOE_QUANTIZE", "4", ["--quantize", 4], ["--quantize", 0]),
    ],
)
def test_an_option_that_names_the_default_wins_over_its_variable(model, call, monkeypatch, name, value, asked, default):
    usual, changed = run(model[0], call), run(model[0], call, *asked)
    assert not np.array_equal(usual, changed)
    monkeypatch.setenv(name, value)
    assert np.array_equal(run(model[0], call), changed)
    assert np.array_equal(run(model[0], call, *default), usual)


def test_bench_times_phases():
    result = hostmoe("bench", "--phases", "--shape", "256,256,8,4", "--tokens", "1,200", "--seconds", 0, "--json")
    short, long = ([phase["name"] for phase in json.loads(line)["phases"]] for line in result.stdout.splitlines())
    assert short == ["gate_up", "down"]
    assert long[:4] == ["count", "prepare", *short]


def test_bench_times_calls_with_gaps_and_guesses():
    options = ["--gap", "0,200", "--guesses", 1, "--shape", "2048,768,8,2", "--spin-us", 1000, "--seconds", 0]
    rows = [json.loads(line) for line in hostmoe("bench", *options, "--json").stdout.splitlines()]
    assert [(row["caller"], round(row["gap_us"])) for row in rows] == [
        (c, g) for c in ("stream", "thread") for g in (0, 200)
    ]
    assert all(row["share_read_ahead"] == 1 and row["tokens"] == 1 for row in rows)
    assert rows[1]["mb_read_ahead"] > 0


def test_bench_compares_thread_counts_and_skips_experts():
    options = ["--shape", "256,256,8,4", "--threads", "1,3", "--skip", 0.5, "--seconds", 0]
    *rows, advice = map(json.loads, hostmoe("bench", *options, "--tokens", "1,16", "--json").stdout.splitlines())
    assert [(row["threads"], row["tokens"]) for row in rows] == [(1, 1), (1, 16), (3, 1), (3, 16)]
    assert rows[0]["weight_gb_per_s"] * rows[0]["median_us"] * 1e3 == pytest.approx(2 * 3 * 256 * 144)
    for key, tokens in [("decode_threads", 1), ("prompt_threads", 16)]:
        times = {row["threads"]: row["median_us"] for row in rows if row["tokens"] == tokens}
        assert advice[key] == (1 if times[1] <= 1.03 * times[3] else 3)
    assert "less than 1" in hostmoe("bench", "--skip", 1, status=2).stderr


@pytest.mark.parametrize("name", ["qwen3.8-flash-next", "deepseek-v4.1-flash", "kimi-k3"])
def test_bench_plans_what_is_left_behind_a_gpu_cache(name):
    options = ["--model", name, "--skip", 0.8, "--tokens", 1, "--topology", "pack:2 [numa] l3:12 core:8 pu:1"]
    plan = json.loads(hostmoe("bench", "--phases", "--plan", *options, "--json").stdout)
    assert [phase["name"] for phase in plan["phases"]] == ["gate_up", "down"]
    assert all(24 <= phase["workers"] <= 192 for phase in plan["phases"])


def test_bench_plans_a_layer_that_would_not_fit_and_starts_no_thread(tmp_path):
    options = ["--phases", "--plan", "--shape", "65536,65536,512,8", "--tokens", "1", "--json"]
    command = [os.environ["HOSTMOE"], "bench", *options, "--topology", "pack:2 [numa] core:96 pu:1"]
    trace = ["strace", "-f", "-o", tmp_path / "calls", "-e", "trace=clone,clone3,exit_group"]
    plan = json.loads(subprocess.check_output([*trace, *command]))
    assert (plan["phases"][0]["name"], plan["phases"][0]["workers"]) == ("gate_up", 192)
    assert 0.9 < plan["least_share"] <= 1 <= plan["most_share"] < 1.1
    calls = (tmp_path / "calls").read_text()
    assert "exit_group" in calls
    assert "clone" not in calls


def test_bench_takes_a_checkpoint(model):
    table = hostmoe("bench", "--checkpoint", model[0], "--layer", 1, "--tokens", 3, "--seconds", 0).stdout
    for words in ["q8_0/bf16/mxfp4", "top-2", "copies", "p99", "of the limit"]:
        assert words in table


def is_in_memory(path):
    return subprocess.check_output(["stat", "--file-system", "--format=%T", path], text=True).strip() == "tmpfs"


def test_bench_times_cold_calls(model):
    if is_in_memory(model[0]):
        pytest.skip("the temporary folder is not on a disk")
    options = ["--cold", "--checkpoint", model[0], "--layer", 1, "--tokens", 3, "--seconds", 0, "--json"]
    line = json.loads(hostmoe("bench", *options).stdout)
    assert line["read_bytes"] >= 0.9 * line["needed_bytes"] > 0
    assert line["median_us"] > 0
    assert line["pread_us"] > 0


def test_info_plans_for_a_described_machine():
    info = json.loads(hostmoe("info", "--topology", "pack:2 [numa] core:2 pu:2", "--json").stdout)
    assert info["workers"] == [{"cpu": cpu, "node": cpu // 4} for cpu in (0, 2, 4, 6)]
    assert info["isa"] in hostmoe("info").stdout


def test_a_host_without_a_gpu_gets_a_clear_error(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert json.loads(hostmoe("info", "--json").stdout)["cuda_handoff"] is None
    assert "CUDA is not available" in hostmoe("info").stdout
    assert "CUDA" in hostmoe("bench", "--cuda", status=1).stderr


def test_info_stays_within_the_affinity_mask():
    cpu = max(os.sched_getaffinity(0))
    info = json.loads(hostmoe("info", "--json", prefix=["taskset", "-c", str(cpu)]).stdout)
    assert [worker["cpu"] for worker in info["workers"]] == [cpu]
    assert "may run only on" in hostmoe("info", "--cpus", cpu + 1, prefix=["taskset", "-c", str(cpu)], status=1).stderr


def test_openmp_binding_costs_no_workers(monkeypatch):
    unbound = hostmoe("info", "--json").stdout
    monkeypatch.setenv("OMP_PROC_BIND", "true")
    assert hostmoe("info", "--json").stdout == unbound
    test_info_stays_within_the_affinity_mask()


@pytest.mark.parametrize(
    ("options", "cpus"),
    [("--cpus 1-2,7", [1, 2, 7]), ("--nodes 1", [4, 6]), ("--rank 2 --ranks 4", [4]), ("--threads 2 --no-pin", [0, 4])],
)
def test_placement_options(options, cpus):
    info = json.loads(hostmoe("info", "--topology", "pack:2 [numa] core:2 pu:2", "--json", *options.split()).stdout)
    assert [worker["cpu"] for worker in info["workers"]] == cpus


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("", 2, "command"),
        ("frobnicate", 2, "frobnicate"),
        ("run", 2, "required"),
        ("bench --format q9", 2, "q4_k"),
        ("bench --model gpt-9", 2, "qwen3-30b-a3b"),
        ("bench --shape 1,2,3", 2, "--shape"),
        ("bench --tokens 0", 2, "--tokens"),
        ("bench --threads -1", 2, "--threads"),
        ("bench --seconds nan", 2, "--seconds"),
        ("bench --layer 1", 2, "--checkpoint"),
        ("bench --shape 100,256,4,2", 1, "multiple of 256"),
        ("bench --shape 256,256,4,5", 1, "top-k"),
        ("bench --shape 65536,65536,65536,1025", 1, "between 1 and 1024"),
        ("bench --shape 65536,65536,65537,1", 1, "at most 65536 experts"),
        ("bench --shape 65536,65536,65536,1", 1, "GB are free"),
        ("bench --checkpoint missing.gguf", 1, "missing.gguf"),
        ("info --topology nonsense", 1, "nonsense"),
        ("bench --waits --queue", 2, "--waits"),
        ("bench --waits --shape 256,256,4,5", 1, "top-k"),
        ("bench --gap 5 --guesses 2", 2, "--guesses"),
        ("bench --idle -1", 2, "--idle"),
        ("bench --shards 2", 2, "--queue"),
        ("info --cpus 3-1", 2, "--cpus"),
        ("info --nodes 999", 1, "node 999"),
        ("info --rank 1", 2, "--ranks"),
        ("info --rank 2 --ranks 2", 1, "rank 2 of 2"),
        ("info --spin-us -5", 1, "-5"),
        ("info --isa mmx", 1, "portable"),
    ],
)
def test_bad_arguments(arguments, status, cause):
    result = hostmoe(*arguments.split(), status=status)
    assert cause in result.stderr
    assert result.stdout == ""
