"""The comparison with the peers, on a tiny layer."""

import json
import os
import subprocess
import sys

import pytest

from bench.compare import report


def test_every_contestant_is_checked_or_has_a_reason(tmp_path):
    options = "--shapes 256,256,8,2 --formats q4_k fp8 --tokens 3 --rounds 1 --seconds 0 --without kt-kernel"
    places = ["--build", os.environ["ENGINES"], "--output", tmp_path / "out"]
    absent = ["--engine", "absent", tmp_path / "absent.so", "plain"]
    subprocess.run([sys.executable, "-m", "bench.compare", *options.split(), *places, *absent], check=True)
    rows = {(r["format"], r["name"], r["configuration"]): r for r in json.loads((tmp_path / "out.json").read_text())}
    assert 0.005 < rows["q4_k", "hostmoe", "automatic"]["error"] < rows["q4_k", "ggml", "CPU"]["error"] < 0.03
    assert rows["fp8", "hostmoe", "automatic"]["error"] < 0.006
    assert rows["fp8", "ggml", "CPU"]["cannot_run"] == "no such format"
    assert "absent.so" in rows["q4_k", "absent", "plain"]["cannot_run"]
    assert "ggml, CPU: no such format (fp8 at 256/256/8/2)" in (tmp_path / "out.md").read_text()
    assert "ggml" in (tmp_path / "out.svg").read_text()


def test_peers_get_their_best_right_configuration_and_hostmoe_its_default():
    cell = {"shape": "1/1/1/1", "format": "q4_k", "tokens": 1}
    results = [
        ("hostmoe", "automatic", 10, 0.01),
        ("hostmoe", "widened", 5, 0.01),
        ("peer", "slow", 40, 0.01),
        ("peer", "fast", 30, 0.02),
        ("peer", "wrong", 1, 0.3),
        ("peer", "not a number", 1, float("nan")),
    ]
    rows = [cell | dict(zip(("name", "configuration", "median_us", "error"), row, strict=True)) for row in results]
    assert report.speed_ups(rows) == {"peer": {report.Cell(**cell): pytest.approx(3)}}
    assert len(list(report.absences(rows))) == 2
