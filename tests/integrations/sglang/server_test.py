"""SGLang's server generates the same through hostmoe as it does alone."""

import functools
import json
import time
from pathlib import Path

import numpy as np
import pytest
from server import LAUNCHER, PROMPTS, SGLANG_SERVE, serving

NEW_TOKENS = 24
ANNOUNCEMENT = "hostmoe runs the routed experts"

# The CPU engine wants a list of cores for each rank. It would take up PyTorch's NCCL, which needs a GPU.
TWO_RANKS = ["--tp-size", "2", "--disable-custom-all-reduce", "--kt-num-gpu-experts", "3"]
FOR_TWO_RANKS = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1", "SGLANG_NCCL_SO_PATH": "none"}


def switches_of_workers(process):
    """How often the kernel has taken each of our workers off a CPU, and how long it has run."""
    tasks = [task for task in Path(f"/proc/{process}/task").iterdir() if (task / "comm").read_text()[:8] == "hostmoe-"]
    return {
        task.name: (
            [line for line in (task / "status").read_text().splitlines() if "ctxt_switches" in line],
            (task / "stat").read_text().split()[13:15],
        )
        for task in tasks
    }


def assert_idle(process):
    time.sleep(1)  # The workers spin for milliseconds after a call.
    before = switches_of_workers(process)
    time.sleep(3)
    assert before
    assert switches_of_workers(process) == before


@pytest.fixture(scope="module")
def without_hostmoe(models, tmp_path_factory):
    @functools.cache
    def generate(family):
        with serving(tmp_path_factory.mktemp("alone"), SGLANG_SERVE, models[family]) as server:
            assert ANNOUNCEMENT not in server.log.read_text()
            return server.generate(PROMPTS, NEW_TOKENS)

    return generate


@pytest.mark.parametrize(
    ("family", "layers", "command", "arguments", "variables"),
    [
        ("qwen3_moe", 3, LAUNCHER, TWO_RANKS, FOR_TWO_RANKS),
        ("deepseek_v3", 2, SGLANG_SERVE, ["--kt-num-gpu-experts", "3"], {"HOSTMOE_SGLANG": "1"}),
    ],
    ids=["qwen3_on_two_ranks", "deepseek_by_sglang_serve"],
)
def test_it_serves_the_same_tokens_and_then_idles(
    models, without_hostmoe, tmp_path_factory, family, layers, command, arguments, variables
):
    expected_tokens, expected_scores = without_hostmoe(family)
    assert len(np.unique(expected_tokens)) > NEW_TOKENS  # A model that repeats itself would show little.

    folder = tmp_path_factory.mktemp("hostmoe")
    with serving(folder, command, models[family], *arguments, HOSTMOE_WATCH=str(folder), **variables) as server:
        tokens, scores = server.generate(PROMPTS, NEW_TOKENS)
        assert tokens == expected_tokens
        print(f"{family}: log-probabilities differ by up to {np.abs(np.subtract(scores, expected_scores)).max():.1e}")
        np.testing.assert_allclose(scores, expected_scores, atol=1e-3)
        assert server.log.read_text().count(ANNOUNCEMENT) == 1

        (watched,) = folder.glob("counters-*.json")
        scheduler = watched.stem.removeprefix("counters-")
        counters = json.loads(watched.read_text())
        assert len(counters["layers"]) == layers
        assert counters["calls"] >= layers * NEW_TOKENS
        assert_idle(scheduler)
        assert json.loads(watched.read_text())["wake_ups"] == counters["wake_ups"]
        assert "traceEvents" in json.loads((folder / f"trace-{scheduler}.json").read_text())
