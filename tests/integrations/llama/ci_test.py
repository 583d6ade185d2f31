"""The README's commands on one small model. They need only llama-server, so every CI run can afford them."""

import json
import shlex
import subprocess

import pytest
from gguf import GGMLQuantizationType as Type
from printed_commands import completion_from, printed_command, search_path
from programs import COMMAND, PROGRAMS, calls, environment, generate, served_tokens, serving, write_lora

from bench.llama import random_model

SIZES = {"hidden": 256, "intermediate": 128, "heads": 4, "kv_heads": 2, "head_size": 64, "vocabulary": 512}
MODEL = random_model.Model(layers=2, experts=8, top_k=2, dense_type=Type.F32, expert_type=Type.F32, **SIZES)


@pytest.fixture
def model(tmp_path):
    random_model.write(MODEL, tmp_path / "my model.gguf")
    return tmp_path / "my model.gguf"


def test_llama_server_gives_stocks_tokens(model, tmp_path):
    """Float experts leave only the order of the sums to differ, which cannot change a greedy token here."""
    ours, log = served_tokens(tmp_path / "log", "-m", model, plugin=True)
    stock, stock_log = served_tokens(tmp_path / "log", "-m", model, plugin=False)
    assert ours == stock
    assert len(set(ours)) > 1
    assert calls(log)[0] >= len(ours)
    assert calls(stock_log) == (0, 0)


@pytest.mark.parametrize("vram", ["0", "1GB"])
def test_the_printed_command_serves_the_model(model, tmp_path, vram):
    line = printed_command("llama.cpp", model, "--vram", vram)
    answer = completion_from(line, tmp_path / "log", "A" * 100, PATH=search_path(PROGRAMS))
    assert answer["usage"]["completion_tokens"] > 0
    assert "compute the experts" in (tmp_path / "log").read_text(errors="replace")


def compare(*arguments, status=0):
    command = [COMMAND, "compare", "--rounds", "2", "--prompt", "100", "--tokens", "4", *map(str, arguments)]
    settings = environment(PATH=search_path(PROGRAMS))
    result = subprocess.run(command, env=settings, capture_output=True, text=True, timeout=600)
    assert result.returncode == status, result.stderr
    return result


def test_compare_starts_the_users_server_both_ways_in_turns(model, tmp_path):
    script, preloads = tmp_path / "start", tmp_path / "preloads"
    script.write_text(f'#!/bin/sh\necho "[$LD_PRELOAD]" >>{shlex.quote(str(preloads))}\nllama-server "$@"\n')
    script.chmod(0o700)
    report = json.loads(compare("--json", "--", script, "-m", model, "--api-key", "mine", "--port", 1).stdout)
    assert ["hostmoe" in line for line in preloads.read_text().splitlines()] == [True, False, False, True]
    for side in ("with", "without"):
        assert len(report["runs"][side]) == 2
        assert min(report[side].values()) > 0
        assert report[side]["peak_memory_mb"] > model.stat().st_size / 1e6
    assert "Generation, tokens a second" in compare(model, "-c", 256).stdout


def test_compare_takes_a_planned_line_and_does_not_hold_stock_back(model, tmp_path):
    script, starts = tmp_path / "start", tmp_path / "starts"
    record = f'echo "$BOTH $GGML_OP_OFFLOAD_MIN_BATCH $1" >>{shlex.quote(str(starts))}'
    script.write_text(f'#!/bin/sh\n{record}\nexec llama-server "$@"\n')
    script.chmod(0o700)
    line = ["BOTH=1", "GGML_OP_OFFLOAD_MIN_BATCH=600", "hostmoe", "exec", "--", script, "--no-op-offload", "-m", model]
    compare("--rounds", 1, "--", *line)
    assert starts.read_text().splitlines() == ["1 600 --no-op-offload", "1  -m"]


def test_compare_gives_no_figures_where_something_is_wrong(model, tmp_path):
    assert "absent.gguf" in compare(tmp_path / "absent.gguf", status=1).stderr
    result = compare("env", "-u", "LD_PRELOAD", "llama-server", "-m", model, status=1)
    assert "hostmoe computed no experts" in result.stderr
    assert result.stdout == ""


def test_the_counters_name_what_computes_and_keep_the_prompt_apart(tmp_path):
    """The LoRA makes the first layer take a call for each product, and the second runs as one call."""
    random_model.write(MODEL, tmp_path / "model.gguf")
    flags = "-m", tmp_path / "model.gguf", "--lora", write_lora(MODEL, tmp_path / "lora.gguf"), "--no-warmup"
    with serving("llama-server", *flags, plugin=True, HOSTMOE_WATCH=str(tmp_path)) as (address, server):
        tokens = generate(address, server)
        (counters,) = (json.loads(file.read_text()) for file in tmp_path.glob("counters-*.json"))
    layers = {each["name"]: each for each in counters["layers"]}
    products = {f"blk.0.ffn_{name}_exps.weight": 0 for name in ("gate", "up", "down")}
    assert {name: each["layer"] for name, each in layers.items()} == products | {"layer 1": 1}
    for name in products:
        assert layers[name]["decoding"]["calls"] >= len(tokens) - 1
        assert layers[name]["prompts"]["tokens"] >= 300
    assert layers["blk.0.ffn_up_exps.weight"]["decoding"]["tokens"] < 2 * len(tokens)
