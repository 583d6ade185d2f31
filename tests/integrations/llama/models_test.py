"""Whole models through llama.cpp's own programs, with and without the plug-in."""

import os
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from programs import (
    COMMAND,
    EXACT,
    PROGRAMS,
    PROMPT,
    calls,
    difference,
    environment,
    generate,
    logits,
    run,
    served_tokens,
    serving,
    write_lora,
    write_models,
)

from bench.llama import random_model

PRELOAD = Path(subprocess.check_output([COMMAND, "exec", "--print-library"], text=True).strip())
QWEN = random_model.Model(
    layers=8, hidden=512, intermediate=256, experts=16, top_k=4, heads=8, kv_heads=2, head_size=64, vocabulary=512
)
MODELS = {
    "qwen3moe": QWEN,
    "gpt-oss": replace(QWEN, architecture="gpt-oss", expert_type=Type.MXFP4),
    "float": replace(QWEN, layers=2, architecture="gpt-oss", dense_type=Type.F32, expert_type=Type.F32),
    "rescaled": replace(QWEN, layers=2, architecture="mellum", dense_type=Type.F32, expert_type=Type.F32),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return write_models(MODELS, tmp_path_factory.mktemp("models"))


@pytest.mark.parametrize("batch", [512, 1])
@pytest.mark.parametrize("name", ["qwen3moe", "gpt-oss"])
def test_logits_are_as_close_as_llama_cpps_own_two_paths(models, name, batch):
    repacked, stock_log = logits(models[name], "-ub", batch, plugin=False)
    plain, _ = logits(models[name], "-ub", batch, "--no-repack", plugin=False)
    ours, log = logits(models[name], "-ub", batch)

    layers, products = calls(log)
    assert calls(stock_log) == (0, 0)
    assert layers >= QWEN.layers * (len(PROMPT) if batch == 1 else 1)
    assert products == 0
    assert "compute the experts packed\n" in log
    assert not re.search("repack tensor .*exps", log)

    own, theirs = difference(ours, repacked), difference(plain, repacked)
    print(f"\n{name}, batches of {batch}: the plug-in differs by {own:.4f}, and the plain path by {theirs:.4f}")
    assert own <= 2 * theirs


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--cpu-moe"],
        ["--load-mode", "none"],
        ["-ot", "exps=CPU"],
        ["--no-repack"],
        ["-t", 9],
        ["-t", 1],
        ["--check-tensors"],
    ],
    ids=str,
)
def test_float_logits_are_the_same_but_for_rounding(models, flags):
    ours, log = logits(models["float"], *EXACT, *flags)
    assert difference(ours, logits(models["float"], *EXACT, plugin=False)[0]) < 1e-5
    assert calls(log)[0] > 0


def test_a_lora_on_the_experts_applies(models, tmp_path):
    flags = [*EXACT, "--lora", write_lora(MODELS["float"], tmp_path / "lora.gguf")]
    ours, log = logits(models["float"], *flags)
    assert difference(ours, logits(models["float"], *flags, plugin=False)[0]) < 1e-5
    assert difference(ours, logits(models["float"], *EXACT)[0]) > 0.01
    assert min(calls(log)) > 0


@pytest.mark.parametrize("flags", [["--cpu-moe"], ["--n-cpu-moe", 1], ["-ot", r"exps\.weight=CPU"]], ids=str)
def test_the_rest_of_the_model_may_be_on_another_device(models, flags):
    """llama.cpp schedules an RPC server as it does a GPU."""
    with serving("ggml-rpc-server", plugin=False) as (address, _):
        ours, log = logits(models["float"], *EXACT, "--rpc", address, "-ngl", 99, *flags)
    assert difference(ours, logits(models["float"], *EXACT, plugin=False)[0]) < 1e-5
    assert re.search(r"RPC.* model buffer size = +[1-9]", log)
    # The third leaves the biases on the device, in the middle of each layer.
    assert tuple(count > 0 for count in calls(log)) == ((False, True) if flags[0] == "-ot" else (True, False))


def test_the_moe_cache_can_read_experts_beside_an_rpc_server(models):
    """It uploads them straight from their buffer."""
    flags = ["-ngl", 99, "--cpu-moe", "--moe-cache-mib", 40, "--load-mode", "none", "-ub", 4]
    with serving("ggml-rpc-server", plugin=False) as (address, _):
        ours, log = logits(models["float"], *EXACT, "--rpc", address, *flags)
    assert re.search(r"hits = [1-9]", log)
    assert difference(ours, logits(models["float"], *EXACT, plugin=False)[0]) < 1e-5


def test_llama_imatrix_sees_each_product(models, tmp_path):
    (tmp_path / "text").write_text(PROMPT)

    def sums(plugin):
        output = tmp_path / f"{plugin}.gguf"
        flags = ["-f", tmp_path / "text", "-o", output, "-c", 128, *EXACT]
        assert bool(calls(run("llama-imatrix", "-m", models["float"], *flags, plugin=plugin).stderr)[1]) == plugin
        return np.concatenate(
            [each.data.ravel() for each in gguf.GGUFReader(output).tensors if each.name.endswith("exps.weight.in_sum2")]
        )

    assert difference(sums(True), sums(False)) < 1e-5


def test_llama_cli_says_the_same(models):
    def answer(plugin):
        flags = ["--single-turn", "--no-show-timings", "--temp", 0, "-n", 24, "-l", "2-inf", *EXACT]
        return run("llama-cli", "-m", models["float"], "-p", "Hello", *flags, plugin=plugin)

    ours = answer(True)
    assert calls(ours.stderr)[0] >= 24
    # Before the prompt comes a spinner, whose length depends on the time that loading takes.
    assert ours.stdout.split("> Hello", 1)[1] == answer(False).stdout.split("> Hello", 1)[1]


def test_a_second_model_gets_the_cores_of_the_first(models):
    first_cpu = hex(1 << min(os.sched_getaffinity(0)))
    twice = ["-m", models["float"], "-m", models["qwen3moe"]]
    flags = ["-p", 0, "-n", 2, "-r", 1, "-t", 2, "-C", first_cpu]
    said = run("llama-bench", *twice, *flags, HOSTMOE_NODES="0").stderr
    first, second = re.findall(r"hostmoe: (\d+) workers", said)
    assert first == second


def test_llama_server_says_the_same(models, tmp_path):
    flags = ["-m", models["float"], *EXACT, "--cpu-moe"]
    ours, log = served_tokens(tmp_path / "log", *flags, plugin=True)
    assert ours == served_tokens(tmp_path / "log", *flags, plugin=False)[0]
    assert calls(log)[0] >= 24


def said_by(model, **settings):
    flags = ["-m", model, "-p", "Hi", "--single-turn", "-n", 1]
    return re.findall("hostmoe: .*", run("llama-cli", *flags, HOSTMOE_VERBOSE="0", **settings).stderr)


def test_it_says_that_it_is_on_in_one_line(models):
    (line,) = said_by(models["float"])
    assert re.fullmatch(r"hostmoe: llama.cpp's threads, on \w+, compute the experts packed", line)
    (line,) = said_by(models["float"], HOSTMOE_THREADS="3")
    assert re.fullmatch(r"hostmoe: 3 workers, on \w+, compute the experts packed", line)


def test_on_portable_it_says_that_it_is_off_and_ggml_repacks(models):
    ours, log = logits(models["qwen3moe"], HOSTMOE_ISA="portable")
    assert len(re.findall("hostmoe: off", log)) == 1
    assert np.array_equal(ours, logits(models["qwen3moe"], plugin=False)[0])


def test_our_barrier_changes_no_bit(models):
    """A wait policy of the user's keeps ggml's own barrier."""
    for threads in (2, 5):
        flags = ["-t", threads, "-ub", 4]
        ours, _ = logits(models["qwen3moe"], *flags)
        assert np.array_equal(ours, logits(models["qwen3moe"], *flags, OMP_WAIT_POLICY="passive")[0])


def test_ld_preload_by_name_turns_it_on(models):
    folders = {"LD_PRELOAD": PRELOAD.name, "LD_LIBRARY_PATH": str(PRELOAD.parent)}
    assert calls(logits(models["float"], plugin=False, **folders)[1])[0] > 0


def test_a_missing_plugin_leaves_llama_cpp_as_stock_and_other_programs_silent(models, tmp_path):
    alone = shutil.copy(PRELOAD, tmp_path)
    (line,) = said_by(models["float"], plugin=False, LD_PRELOAD=alone)
    assert line.startswith("hostmoe: off, since")
    assert subprocess.run(["env"], env=environment(LD_PRELOAD=alone), capture_output=True, check=True).stderr == b""


def test_a_program_that_opens_a_model_without_ggmls_libraries_is_told_so(models):
    """So does a llama.cpp that is linked statically."""
    said = run(shutil.which("sha256sum"), models["float"], models["float"]).stderr
    assert re.fullmatch("hostmoe: off in sha256sum, which opens a model without ggml's shared .* instead.\n", said)


def test_it_offers_no_device_of_its_own():
    assert run("llama-cli", "--list-devices").stdout == run("llama-cli", "--list-devices", plugin=False).stdout


def test_a_rescaled_input_to_down_runs_in_one_call(models):
    ours, log = logits(models["rescaled"], *EXACT)
    assert difference(ours, logits(models["rescaled"], *EXACT, plugin=False)[0]) < 1e-5
    assert calls(log)[0] > 0
    assert calls(log)[1] == 0


@pytest.mark.parametrize("name", ["qwen3moe", "gpt-oss"])
def test_in_place_gives_the_same_bits_and_nothing_is_repacked_but_other_weights(models, name):
    ours, log = logits(models[name], HOSTMOE_LAYOUT="in_place")
    assert np.array_equal(ours, logits(models[name])[0])
    assert "experts in place" in log
    assert not re.search("repack tensor .*exps", log)
    assert calls(log)[0] >= QWEN.layers


@pytest.fixture(scope="module")
def large_model(tmp_path_factory):
    """It is nearly all experts, in a type that ggml repacks."""
    model = replace(QWEN, layers=4, hidden=1024, intermediate=512, experts=128)
    return write_models({"large": model}, tmp_path_factory.mktemp("large"))["large"]


def test_the_benchmark_runs_and_finds_the_weights_held_once(large_model):
    from bench.llama.runs import llama_bench

    megabytes = large_model.stat().st_size / 1e6
    for mode in ("none", "mmap"):
        result = llama_bench(PROGRAMS, large_model, PRELOAD, ["-lm", mode])
        assert megabytes < result["peak"] < 1.3 * megabytes, mode


def memory_after_a_request(model, *flags, plugin):
    """In units of the model's size."""
    with serving("llama-server", "-m", model, "-c", 512, *flags, plugin=plugin) as (address, server):
        generate(address, server, "Hello")
        lines = re.findall(r"(\w+):\s+(\d+) kB", Path(f"/proc/{server.pid}/status").read_text())
    return {name: int(size) * 1024 / model.stat().st_size for name, size in lines}


def test_no_repack_makes_no_private_copy(large_model):
    assert memory_after_a_request(large_model, plugin=True)["RssAnon"] > 0.9
    stock = memory_after_a_request(large_model, "--no-repack", plugin=False)["RssAnon"]
    assert memory_after_a_request(large_model, "--no-repack", plugin=True)["RssAnon"] < stock + 0.05


@pytest.mark.parametrize("mode", ["mlock", "mmap+mlock"])
def test_mlock_locks_the_experts_once(large_model, mode):
    """It needs the right to lock that much, as stock does."""
    memory = memory_after_a_request(large_model, "--load-mode", mode, plugin=True)
    assert 0.9 < memory["VmLck"] < 1.1
    assert memory["VmRSS"] < 1.3


def test_one_thread_takes_one_core(models):
    def switches_of_workers(server):
        tasks = [(task / "status").read_text() for task in Path(f"/proc/{server.pid}/task").iterdir()]
        return [re.findall(r"ctxt_switches:\s+(\d+)", task) for task in tasks if "hostmoe-" in task.split("\n")[0]]

    with serving("llama-server", "-m", models["qwen3moe"], "-t", 1, plugin=True) as (address, server):
        generate(address, server)
        before = switches_of_workers(server)
        generate(address, server, PROMPT[::-1])
        assert before
        assert switches_of_workers(server) == before


def test_fit_counts_the_experts(large_model, tmp_path):
    """Stock counts only those that it does not repack."""

    def host_memory(*flags, plugin):
        log = served_tokens(tmp_path / "log", "-m", large_model, "-v", *flags, prompt="Hi", plugin=plugin)[1]
        return int(re.search(r"projected to use (\d+) MiB of host memory", log)[1])

    assert host_memory(plugin=True) == pytest.approx(host_memory("--no-repack", plugin=False), rel=0.05)


def test_settings_come_from_the_environment(models):
    usual, _ = logits(models["qwen3moe"])
    changed, log = logits(models["qwen3moe"], HOSTMOE_THREADS="3", HOSTMOE_LAYOUT="widened")
    assert "hostmoe: 3 workers" in log
    assert np.array_equal(changed, usual)
    for name in ("HOSTMOE_THREADS", "HOSTMOE_LAYOUT"):
        flags = ["-m", models["qwen3moe"], "-o", os.devnull]
        failed = run("llama-results", *flags, plugin=False, succeeds=False, LD_PRELOAD=str(PRELOAD), **{name: "many"})
        assert failed.returncode == 1
        assert f"{name} must be" in failed.stderr
