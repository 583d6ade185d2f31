"""Whole models through llama.cpp's own programs, with and without the plug-in."""

import contextlib
import json
import os
import re
import socket
import subprocess
import time
import urllib.request
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from bench.llama import random_model

PROGRAMS = Path(os.environ["LLAMA_PROGRAMS"])
QWEN = random_model.Model(
    layers=8, hidden=512, intermediate=256, experts=16, top_k=4, heads=8, kv_heads=2, head_size=64, vocabulary=512
)
MODELS = {
    "qwen3moe": QWEN,
    "gpt-oss": replace(QWEN, architecture="gpt-oss", expert_type=Type.MXFP4),
    "float": replace(QWEN, layers=2, architecture="gpt-oss", dense_type=Type.F32, expert_type=Type.F32),
}
# With its prefix it has 304 tokens. llama-results aborts unless that is a multiple of 4.
PROMPT = "".join(chr(code) for code in np.random.default_rng(0).integers(ord("A"), ord("z"), 300))
# Either makes the programs look for plug-ins. Only llama-cli and llama-server have the second.
LOOK, LOOK_WITHOUT_OVERRIDE = ["-ot", "nothing=CPU"], ["-otd", "nothing=CPU"]
EXACT = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, model in MODELS.items():
        random_model.write(model, folder / f"{name}.gguf")
    return {name: folder / f"{name}.gguf" for name in MODELS}


def environment(plugin, **settings):
    others = {name: value for name, value in os.environ.items() if name != "GGML_BACKEND_PATH"}
    return (
        others | {"HOSTMOE_VERBOSE": "1"} | settings | ({"GGML_BACKEND_PATH": os.environ["PLUGIN"]} if plugin else {})
    )


def run(program, *arguments, plugin=True, succeeds=True, **settings):
    result = subprocess.run(
        [PROGRAMS / program, *map(str, arguments)],
        env=environment(plugin, **settings),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
        timeout=300,
    )
    assert (result.returncode == 0) == succeeds, result.stderr[-3000:]
    return result


def calls(log):
    """Whole layers and single products."""
    counts = re.findall(r"hostmoe: ran (\d+) whole layers and (\d+) single products", log)
    return sum(int(layers) for layers, _ in counts), sum(int(products) for _, products in counts)


def logits(model, *flags, **settings):
    output = model.with_name("logits.gguf")
    result = run("llama-results", "-m", model, "-p", PROMPT, "-o", output, "-c", 512, "-v", *LOOK, *flags, **settings)
    values = next(tensor.data for tensor in gguf.GGUFReader(output).tensors if tensor.name == "logits")
    return values.astype(np.float64).ravel(), result.stderr


def difference(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@contextlib.contextmanager
def serving(program, *arguments, plugin, log=subprocess.DEVNULL):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [PROGRAMS / program, "--host", "127.0.0.1", "--port", str(port), *map(str, arguments)]
    with subprocess.Popen(command, env=environment(plugin), stdout=log, stderr=log) as server:
        try:
            wait_for(lambda: socket.create_connection(("127.0.0.1", port)).close(), server)
            yield f"127.0.0.1:{port}", server
        finally:
            server.terminate()


def wait_for(action, server):
    for _ in range(600):
        with contextlib.suppress(OSError):
            return action()
        assert server.poll() is None
        time.sleep(0.1)
    raise TimeoutError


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
    experts = sum(tensor.size for tensor in random_model.tensors(MODELS[name]) if "_exps" in tensor.name)
    assert f"HOSTMOE model buffer size = {experts / 2**20:8.2f} MiB" in log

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
        ["-ot", "exps=HOSTMOE"],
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
    writer = gguf.GGUFWriter(tmp_path / "lora.gguf", "gpt-oss")
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 8)
    halves = []
    for tensor in random_model.tensors(MODELS["float"]):
        if re.fullmatch(r"blk\.0\..*_exps\.weight", tensor.name):
            experts, rows, columns = tensor.shape
            halves.append(random_model.Tensor(tensor.name + ".lora_a", (experts, 8, columns)))
            halves.append(random_model.Tensor(tensor.name + ".lora_b", (experts, rows, 8)))
    random_model.write_tensors(writer, halves)

    flags = [*EXACT, "--lora", tmp_path / "lora.gguf"]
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
    # The third leaves the biases on the device, in the middle of each chain.
    assert tuple(count > 0 for count in calls(log)) == ((False, True) if flags[0] == "-ot" else (True, False))


def test_llama_imatrix_sees_each_product(models, tmp_path):
    (tmp_path / "text").write_text(PROMPT)

    def sums(plugin):
        output = tmp_path / f"{plugin}.gguf"
        flags = ["-f", tmp_path / "text", "-o", output, "-c", 128, *EXACT, *LOOK]
        assert bool(calls(run("llama-imatrix", "-m", models["float"], *flags, plugin=plugin).stderr)[1]) == plugin
        return np.concatenate(
            [each.data.ravel() for each in gguf.GGUFReader(output).tensors if each.name.endswith("exps.weight.in_sum2")]
        )

    assert difference(sums(True), sums(False)) < 1e-5


def test_llama_cli_says_the_same(models):
    def answer(plugin):
        flags = ["--single-turn", "--no-show-timings", "--temp", 0, "-n", 24, "-l", "2-inf", *EXACT]
        return run("llama-cli", "-m", models["float"], "-p", "Hello", *LOOK_WITHOUT_OVERRIDE, *flags, plugin=plugin)

    ours = answer(True)
    assert calls(ours.stderr)[0] >= 24
    assert ours.stdout == answer(False).stdout


def test_llama_server_says_the_same(models, tmp_path):
    def tokens(plugin):
        flags = ["-m", models["float"], *EXACT, *LOOK_WITHOUT_OVERRIDE]
        body = {"prompt": PROMPT, "n_predict": 24, "temperature": 0, "ignore_eos": True, "return_tokens": True}
        with (
            open(tmp_path / "log", "w") as log,
            serving("llama-server", *flags, plugin=plugin, log=log) as (address, server),
        ):
            request = urllib.request.Request(f"http://{address}/completion", json.dumps(body).encode())
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            return json.load(wait_for(lambda: direct.open(request, timeout=60), server))["tokens"]

    assert tokens(False) == tokens(True)
    assert calls((tmp_path / "log").read_text(errors="replace"))[0] >= 24


def test_the_benchmark_runs_and_finds_the_weights_held_once(tmp_path):
    from bench.llama.__main__ import bench

    model = replace(QWEN, layers=4, hidden=1024, intermediate=512, experts=128)
    random_model.write(model, tmp_path / "model.gguf")
    megabytes = (tmp_path / "model.gguf").stat().st_size / 1e6
    for mode in ("none", "mmap"):
        result = bench(PROGRAMS / "llama-bench", tmp_path / "model.gguf", Path(os.environ["PLUGIN"]), ["-lm", mode])
        assert megabytes < result["peak"] < 1.3 * megabytes, mode


def test_settings_come_from_the_environment(models):
    usual, _ = logits(models["qwen3moe"])
    changed, log = logits(models["qwen3moe"], HOSTMOE_THREADS="3", HOSTMOE_LAYOUT="widened")
    assert "hostmoe: 3 workers" in log
    assert np.array_equal(changed, usual)
    for name in ("HOSTMOE_THREADS", "HOSTMOE_LAYOUT"):
        failed = run(
            "llama-results", "-m", models["qwen3moe"], "-o", os.devnull, *LOOK, succeeds=False, **{name: "many"}
        )
        assert failed.returncode == 1
        assert f"{name} must be" in failed.stderr
