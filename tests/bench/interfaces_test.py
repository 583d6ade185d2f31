"""The benchmark of the interfaces, on a tiny layer."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from bench.compare.problem import Problem, Shape
from bench.interfaces import report
from bench.interfaces.native import ON_THE_GPU
from bench.interfaces.problem import StoredProblem


def run(folder, options, build=os.environ["ENGINES"]):
    """Returns the exit status, the rows and the report."""
    command = [sys.executable, "-m", "bench.interfaces", "--shapes", "256,512,8,3", "--rounds", "1", "--seconds", "0"]
    status = subprocess.run([*command, *options.split(), "--build", build, "--output", folder / "out"]).returncode
    return status, json.loads((folder / "out.json").read_text()), (folder / "out.md").read_text()


def test_every_interface_computes_the_same_layer(tmp_path):
    interfaces = "--interfaces c python stream llama.cpp llama.cpp-gpu"
    status, rows, text = run(tmp_path, f"{interfaces} --formats q4_k --tokens 32 2 --unused-slots 1")
    assert status == 0
    found = {
        (each.ours["name"].removesuffix(", simulated"), each.ours["tokens"]): each for each in report.results(rows)
    }
    names = ["C++", "C", "Python", "Stream call", "llama.cpp"]
    assert found.keys() == {(name, tokens) for name in names for tokens in (2, 32)} | {("llama.cpp beside a GPU", 2)}
    for (name, tokens), (ours, base, own) in found.items():
        assert 0.005 < ours["error"] < 0.02
        assert ours["error"] == pytest.approx(base["error"], rel=1e-3)
        assert {"start_s", "load_s", "first_call_s", "median_us"} <= ours.keys()
        assert f"| {tokens} | {name}" in text
        assert (own is not None) == name.startswith("llama.cpp")
        if own is not None:
            assert ours["error"] < own["error"]  # ggml rounds more coarsely, so the two sides really differ.
            assert "compute the experts" in ours["said"][0]
            assert not own["said"]
    assert ON_THE_GPU in text


def test_transformers_runs_with_and_without_hostmoe(tmp_path):
    status, rows, _ = run(tmp_path, "--interfaces transformers --formats bf16 --tokens 2")
    assert status == 0
    assert {row["configuration"] for row in rows} == {"default", "offloaded", "hostmoe", "eager", "grouped_mm"}
    for row in rows:
        assert row["error"] < 0.01
        assert bool(row["said"]) == (row["is_ours"] and row["host"] == "transformers")


def test_a_row_that_cannot_run_fails_the_run(tmp_path):
    status, _, text = run(tmp_path, "--interfaces c --formats bf16 --tokens 1", build=tmp_path)
    assert status == 1
    assert "c_engine.so" in text


def test_routing_keeps_its_skew_and_goes_round_all_experts():
    layer = Shape(hidden=32, intermediate=32, experts=24, top_k=4), "bf16", 0.8, None, None, None
    drawn, stored = Problem(*layer), StoredProblem(*layer, folder=None, unused_slots=0)
    assert sorted(stored.routings(1, 0)[3:9].flat) == list(range(24))
    for before, after in zip(drawn.routings(64, 0), stored.routings(64, 0), strict=True):
        assert np.array_equal(np.equal.outer(before, before), np.equal.outer(after, after))
        assert np.bincount(after.flat).max() > 2 * after.size / 24


def test_gaps_are_against_the_hosts_fastest_right_path_and_worst_first():
    keys = "name", "host", "is_ours", "median_us", "error"
    timed = [("a", "a", True, 10, 0), ("a", "a", False, 40, 0), ("b", "b", True, 30, 0)]
    timed += [("b", "b", False, 20, 0), ("b", "b", False, 25, 0), ("b", "b", False, 1, 0.3)]
    cell = {"shape": "1/1/1/1", "format": "bf16", "tokens": 1, "start_s": 1, "load_s": 1, "first_call_s": 1}
    found = report.results([cell | dict(zip(keys, row, strict=True)) for row in timed])
    lines = report.worst_gaps(found)[-1].splitlines()[2:]
    assert [line.split(" | ")[:2] for line in lines] == [["| 1.50", "b"], ["| 0.25", "a"]]
