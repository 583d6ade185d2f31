"""One binary of the plug-in, under the llama.cpp of several packages. Their environments are in PACKAGES."""

import json
import os
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from programs import (
    EXACT,
    PROGRAMS,
    PROMPT,
    ask,
    calls,
    difference,
    environment,
    free_port,
    logits,
    run,
    serving,
    write_models,
)

from bench.llama import random_model

PACKAGES = Path(os.environ["PACKAGES"])
QWEN = random_model.Model(
    layers=8, hidden=512, intermediate=256, experts=16, top_k=4, heads=8, kv_heads=2, head_size=64, vocabulary=512
)
MODELS = {
    "quantized": QWEN,
    "float": replace(QWEN, layers=2, architecture="gpt-oss", dense_type=Type.F32, expert_type=Type.F32),
}
PROMPTS = [PROMPT[start : start + length] for start in range(0, 40, 10) for length in (1, 9, 60)]
SERVERS = {
    "ours": PROGRAMS,
    "backends opened at run time": PACKAGES / "llama-vulkan/bin",
    **{f"conda-forge {build}": PACKAGES / f"llama-{build}/bin" for build in (6441, 7423, 8224, 9222)},
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return write_models(MODELS, tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="module")
def limits(models):
    """Those of models_test.py: rounding for floats, and otherwise twice the difference of llama.cpp's own two paths."""
    repacked, plain = (logits(models["quantized"], *flags, plugin=False)[0] for flags in ([], ["--no-repack"]))
    return {"float": 1e-5, "quantized": 2 * difference(plain, repacked)}


def centred(rows):
    """Logarithms of probabilities are logits but for a constant in each row."""
    return np.array(rows) - np.mean(rows, axis=1, keepdims=True)


def check(name, ours, stock, limit):
    print(f"\n{name}: the logits differ by {difference(ours, stock):.2g}, of {limit:.2g} allowed")
    assert 0 < difference(ours, stock) <= limit


def served_logits(folder, model, log_file, plugin, exact=EXACT):
    """Older versions have no llama-results."""
    rows = []
    with (
        open(log_file, "w") as log,
        serving(folder / "llama-server", "-m", model, "-c", 512, *exact, plugin=plugin, log=log) as (address, server),
    ):
        for prompt in PROMPTS:
            body = {"prompt": prompt, "n_predict": 1, "n_probs": QWEN.vocabulary, "cache_prompt": False}
            body["logit_bias"] = [[300, 1000]]  # The server says nothing of a token that is half a character.
            (token,) = ask(address, server, body)["completion_probabilities"]
            rows.append([each["logprob"] for each in sorted(token["top_logprobs"], key=lambda each: each["id"])])
    return centred(rows), log_file.read_text(errors="replace")


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("name", SERVERS)
def test_llama_server_gives_stocks_logits(models, limits, name, kind, tmp_path):
    ours, log = served_logits(SERVERS[name], models[kind], tmp_path / "log", True)
    stock, stock_log = served_logits(SERVERS[name], models[kind], tmp_path / "log", False)
    assert "compute the experts packed" in log
    assert calls(log)[0] >= len(PROMPTS) * MODELS[kind].layers
    assert calls(log)[1] == 0
    assert "hostmoe" not in stock_log.replace(str(PACKAGES), "")
    check(f"{name}, {kind}", ours, stock, limits[kind])


def test_a_version_that_is_too_old_says_so_once_and_runs_as_stock(models, tmp_path):
    folder = PACKAGES / "llama-5649/bin"
    ours, log = served_logits(folder, models["quantized"], tmp_path / "log", True, exact=())
    assert log.count("hostmoe: ") == log.count("hostmoe: off, since this ggml has no") == 1
    assert np.array_equal(ours, served_logits(folder, models["quantized"], tmp_path / "log", False, exact=())[0])


PYTHON_PROGRAM = """
import json, sys, llama_cpp
for _ in range(2):  # The second model may get the addresses of the first.
    model = llama_cpp.Llama(sys.argv[1], logits_all=True, type_k=0, type_v=0, verbose=False)
    tokens = model.tokenize(sys.argv[2].encode())
    model.eval(tokens[:-1])
    model.eval(tokens[-1:])
    scores = model.scores[: len(tokens)].tolist()
    model.close()
json.dump(scores, sys.stdout)
"""


@pytest.mark.parametrize("kind", MODELS)
def test_llama_cpp_python_gives_stocks_logits(models, limits, kind):
    python = PACKAGES / "llama-cpp-python/bin/python"
    ours, stock = (run(python, "-c", PYTHON_PROGRAM, models[kind], PROMPT, plugin=plugin) for plugin in (True, False))
    assert "compute the experts packed" in ours.stderr
    assert calls(ours.stderr) == (4 * MODELS[kind].layers, 0)
    check(f"llama-cpp-python, {kind}", *(np.array(json.loads(each.stdout)) for each in (ours, stock)), limits[kind])


@pytest.mark.parametrize("kind", MODELS)
def test_the_rpc_server_gives_stocks_logits_to_one_client_after_another(models, limits, kind, tmp_path):
    def through_server(plugin):
        with open(tmp_path / "log", "w") as log, serving("ggml-rpc-server", plugin=plugin, log=log) as (address, _):
            for each in sorted(MODELS, key=kind.__eq__):
                values, _ = logits(models[each], *EXACT, "--rpc", address, "-ngl", 99, plugin=False)
        assert ("compute the experts in place" in (tmp_path / "log").read_text()) == plugin
        return values

    check(f"RPC, {kind}", through_server(True), through_server(False), limits[kind])


def test_ollama_gives_stocks_logits(models, limits, tmp_path):
    ollama = PACKAGES / "ollama/bin/ollama"
    (tmp_path / "Modelfile").write_text(f"FROM {models['quantized']}\n")

    def best_tokens(plugin):
        port = free_port()
        settings = {"OLLAMA_HOST": f"127.0.0.1:{port}", "HOME": str(tmp_path), "OLLAMA_NO_CLOUD": "1"}
        with (
            open(tmp_path / "log", "w") as log,
            serving(ollama, "serve", plugin=plugin, log=log, port=port, **settings) as (address, server),
        ):
            create = [ollama, "create", "random", "-f", tmp_path / "Modelfile"]
            subprocess.run(create, env=environment(**settings), check=True, capture_output=True)
            body = {"model": "random", "raw": True, "stream": False, "logprobs": True, "top_logprobs": 20}
            body["options"] = {"num_predict": 1, "temperature": 0}
            answers = [ask(address, server, body | {"prompt": prompt}, "api/generate") for prompt in PROMPTS]
        assert ("compute the experts in place" in (tmp_path / "log").read_text()) == plugin
        return [
            {each["token"]: each["logprob"] for each in answer["logprobs"][0]["top_logprobs"]} for answer in answers
        ]

    # It gives only its 20 best tokens, so their differences are measured against the spread of all logits.
    pairs = list(zip(best_tokens(True), best_tokens(False), strict=True))
    changes = np.array([ours[token] - stock[token] for ours, stock in pairs for token in ours.keys() & stock.keys()])
    changed = np.sqrt(np.mean(changes**2)) / logits(models["quantized"], plugin=False)[0].std()
    print(f"\nOllama: the logits differ by {changed:.2g}, of {limits['quantized']:.2g} allowed")
    assert len(changes) > 15 * len(PROMPTS)
    assert 0 < changed <= limits["quantized"]
