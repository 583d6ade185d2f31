"""Whole models beside llama.cpp's Vulkan backend, on a software driver. It shows placement and numbers, not speed."""

import functools
import os
import re
import subprocess
from dataclasses import replace

import pytest
from gguf import GGMLQuantizationType as Type
from programs import (
    PROMPT,
    calls,
    command,
    difference,
    environment,
    logits,
    served_tokens,
    write_lora,
    write_models,
)

from bench.llama import random_model

QWEN = random_model.Model(
    layers=4, hidden=256, intermediate=256, experts=32, top_k=4, heads=4, kv_heads=2, head_size=64, vocabulary=512
)
MODELS = {
    "qwen3moe": QWEN,
    "gpt-oss": replace(QWEN, architecture="gpt-oss", expert_type=Type.MXFP4),
    "rescaled": replace(QWEN, architecture="mellum"),
    "float": replace(QWEN, layers=2, dense_type=Type.F32, expert_type=Type.F32),
}
SHORT_PROMPT = PROMPT[:60]  # 64 tokens
# Unless it is named, llama.cpp passes over a device that is a CPU.
GPU = {"GGML_VK_VISIBLE_DEVICES": "0"}
ON_GPU = ("-ngl", "99", "--flash-attn", "off")
SMALL = ("-ub", "4")
CACHE = ("--cpu-moe", *SMALL, "--moe-cache-mib", "5")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return write_models(MODELS, tmp_path_factory.mktemp("models"))


@functools.cache
def scheduled(model, flags, plugin, **settings):
    """The logits, the scheduler's own lines on each split and node, and the whole log."""
    settings = GPU | {"GGML_SCHED_DEBUG": "2"} | settings
    values, log = logits(model, *flags, "--no-log-prefix", prompt=SHORT_PROMPT, plugin=plugin, **settings)
    return values, re.findall(r"## SPLIT.*|node #.*", re.sub(r"hostmoe: .*\n", "", log)), log


def product_backends(schedule):
    """Where the last graph's first layer multiplies by its experts. The scheduler cuts the names short."""
    last_graph = "\n".join(schedule).rsplit("## SPLIT #0:", 1)[1]
    return set(re.findall(r"MUL_MAT_ID\): +ffn_moe_\w+-0 \(.*?\) \[ *(\w+)", last_graph))


def compare(model, flags, **settings):
    """Checks that the plug-in changes no placement, and the logits no more than moving the experts to the GPU does."""
    stock, stock_schedule, stock_log = scheduled(model, flags, False, **settings)
    ours, schedule, log = scheduled(model, flags, True, **settings)
    assert len(schedule) > 100
    assert schedule == stock_schedule
    assert calls(stock_log) == (0, 0)
    lora = flags[flags.index("--lora") :][:2] if "--lora" in flags else ()
    gpu, cpu = (scheduled(model, (*ON_GPU, *SMALL, *lora, *more), False)[0] for more in [(), ("--cpu-moe",)])
    own, theirs = difference(ours, stock), difference(cpu, gpu)
    print(f"\n{model.stem} {' '.join(flags)}: the plug-in differs by {own:.4f}, stock's placements by {theirs:.4f}")
    assert own <= 2 * theirs
    return product_backends(schedule), log


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        *[(name, ("--cpu-moe", *SMALL)) for name in ("qwen3moe", "gpt-oss", "rescaled")],
        *[("qwen3moe", ("--cpu-moe", *SMALL, "--load-mode", mode)) for mode in ("none", "mlock", "mmap+mlock")],
        ("qwen3moe", ("--n-cpu-moe", "2", *SMALL)),
        ("qwen3moe", ("-ot", "exps=CPU", *SMALL)),
        ("qwen3moe", ("--cpu-moe", "--no-op-offload")),
    ],
    ids=str,
)
def test_what_stock_gives_to_the_cpu_runs_in_place_as_one_call(models, name, flags):
    backends, log = compare(models[name], (*ON_GPU, *flags))
    assert backends == {"CPU"}
    assert "compute the experts in place" in log
    assert calls(log)[0] >= (2 * 16 if "-ub" in flags else 1)
    assert calls(log)[1] == 0


def test_large_batches_go_to_the_gpu_until_the_threshold_is_raised(models):
    flags = (*ON_GPU, "--cpu-moe")
    assert compare(models["qwen3moe"], flags)[0] == {"Vulka"}
    backends, log = compare(models["qwen3moe"], flags, GGML_OP_OFFLOAD_MIN_BATCH="65")
    assert backends == {"CPU"}
    assert calls(log)[0] >= QWEN.layers


@pytest.mark.parametrize("layout", ["packed", "widened"])
def test_a_copy_keeps_the_cache_and_changes_no_bit(models, layout):
    flags = (*ON_GPU, *CACHE, "--moe-cache-cpu-share", "0.5")
    values, schedule, log = scheduled(models["qwen3moe"], flags, True, HOSTMOE_LAYOUT=layout)
    usual, usual_schedule, _ = scheduled(models["qwen3moe"], flags, True)
    assert f"{layout} beside llama.cpp's copy" in log
    assert schedule == usual_schedule
    assert (values == usual).all()


def test_decoding_reads_the_next_layer_ahead_unless_the_user_has_chosen_otherwise(models, tmp_path):
    def served(*flags, **settings):
        flags = ("-m", models["qwen3moe"], *ON_GPU, "--cpu-moe", "-c", 512, *flags)
        tokens, log = served_tokens(tmp_path / "log", *flags, prompt="Hello", plugin=True, **settings, **GPU)
        return tokens, re.search(r"read \d+ MB ahead for [1-9]\d* of \d+ calls, and guessed [1-9]\d*%", log)

    tokens, said = served()
    assert said
    assert served(HOSTMOE_LOOK_AHEAD="0") == served("-t", 1) == served(OMP_WAIT_POLICY="passive") == (tokens, None)


def test_the_cache_works(models):
    backends, log = compare(models["qwen3moe"], (*ON_GPU, *CACHE))
    assert backends == {"Vulka"}
    assert re.search(r"hits = [1-9]", log)


@pytest.mark.parametrize("name", ["qwen3moe", "gpt-oss", "rescaled"])
def test_the_cpus_share_of_the_misses_is_one_call_a_layer(models, name):
    backends, log = compare(models[name], (*ON_GPU, *CACHE, "--moe-cache-cpu-share", "0.5"))
    assert backends == {"Vulka", "CPU"}
    assert re.search(r"misses = \d+ \([1-9]\d* on the CPU", log)
    assert calls(log)[0] >= QWEN.layers * 16
    assert calls(log)[1] == 0


def test_a_lora_applies(models, tmp_path):
    lora = str(write_lora(QWEN, tmp_path / "lora.gguf"))
    _, log = compare(models["qwen3moe"], (*ON_GPU, "--cpu-moe", *SMALL, "--lora", lora))
    assert min(calls(log)) > 0


def test_layers_that_stay_on_the_cpu_whole_run_too(models):
    _, log = compare(models["qwen3moe"], ("-ngl", "2", "--flash-attn", "off", *SMALL))
    assert calls(log)[0] >= 3 * 16


def test_two_gpus_share_the_layers_and_are_pipelined(models):
    two = {"GGML_VK_VISIBLE_DEVICES": "0,0"}
    _, log = compare(models["qwen3moe"], (*ON_GPU, "--cpu-moe", *SMALL), **two)
    assert re.search(r"Vulkan1 model buffer size = +0?\.?\d*[1-9]", log)
    assert calls(log)[0] >= QWEN.layers * 16
    assert "pipeline parallelism enabled" in compare(models["qwen3moe"], (*ON_GPU, *SMALL), **two)[1]


@pytest.mark.parametrize("flags", [("--cpu-moe", "--no-host"), ("--device", "none")], ids=str)
def test_experts_that_stock_would_repack_are_packed(models, flags):
    _, _, stock_log = scheduled(models["qwen3moe"], (*ON_GPU, *flags), False)
    _, _, log = scheduled(models["qwen3moe"], (*ON_GPU, *flags), True)
    assert re.search("repack tensor .*exps", stock_log)
    assert "compute the experts packed\n" in log
    assert calls(log)[0] >= QWEN.layers


def test_a_draft_model_gives_the_same_tokens(models, tmp_path):
    draft = ["--model-draft", models["float"], "--cpu-moe-draft", "--spec-type", "draft-simple"]
    flags = ["-m", models["float"], *ON_GPU, "--cpu-moe", "-c", 512, *draft]
    # In place, so few tokens of floats would be left to ggml.
    ours, log = served_tokens(tmp_path / "log", *flags, prompt="Hello", plugin=True, HOSTMOE_LAYOUT="packed", **GPU)
    assert ours == served_tokens(tmp_path / "log", *flags, prompt="Hello", plugin=False, **GPU)[0]
    assert calls(log)[0] >= 24


@pytest.fixture(scope="module")
def large_model(tmp_path_factory):
    """It has 2.7 GB of experts, which is more than the software GPU reports."""
    large = replace(QWEN, layers=12, hidden=1024, intermediate=1024, experts=128)
    return write_models({"large": large}, tmp_path_factory.mktemp("large"))["large"]


def test_fit_places_the_same_tensors(large_model, tmp_path):
    def buffers(plugin):
        _, log = served_tokens(tmp_path / "log", "-m", large_model, "-c", 512, "-v", prompt="Hi", plugin=plugin, **GPU)
        assert (calls(log)[0] > 0) == plugin
        return re.findall(r"\w+ model buffer size = .*", log)[-2:]

    assert buffers(True) == buffers(False)


@pytest.mark.parametrize("mode", ["none", "mmap", "mlock", "mmap+mlock", "dio"])
def test_peak_memory_is_within_two_percent(large_model, mode, tmp_path):
    def peak(plugin):
        flags = [
            "-m",
            large_model,
            "-p",
            PROMPT[:12],
            "-o",
            tmp_path / "logits",
            "-c",
            512,
            *ON_GPU,
            "--cpu-moe",
            "-lm",
            mode,
        ]
        with open(tmp_path / "log", "w") as log:
            words = command("llama-results", *flags, plugin=plugin)
            process = subprocess.Popen(words, env=environment(**GPU), stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            _, process.returncode, usage = os.wait4(process.pid, 0)
        assert process.returncode == 0
        assert (calls((tmp_path / "log").read_text(errors="replace"))[0] > 0) == plugin
        return usage.ru_maxrss / 1024

    # The driver takes more until its cache of shaders has filled, and now and then 40 MB more on either side.
    stock, ours = (min(peak(plugin) for _ in range(3)) for plugin in (False, True))
    print(f"\n--load-mode {mode}: {ours:.0f} MiB, and {stock:.0f} without the plug-in")
    assert ours <= 1.02 * stock
