"""The metrics that HOSTMOE_WATCH offers, as Prometheus's own parser reads them."""

import json
import os
import signal

import pytest
from prometheus_client.parser import text_string_to_metric_families
from support import random_call, random_weights, run_program, write_gguf

import hostmoe


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "watch").mkdir()
    monkeypatch.setenv("HOSTMOE_WATCH", str(tmp_path / "watch"))
    return tmp_path / "watch"


def collect(folder):
    """All samples of a folder, with the checks that a collector makes."""
    samples = []
    for file in folder.glob("*.prom"):
        for family in text_string_to_metric_families(file.read_text()):
            assert (family.type, bool(family.documentation)) == ("counter", True)
            samples += family.samples
    assert len({(each.name, *sorted(each.labels.items())) for each in samples}) == len(samples)
    return samples


def values(samples, metric, /, **labels):
    return [each.value for each in samples if each.name == metric and labels.items() <= each.labels.items()]


def test_metrics_have_the_counters_in_base_units_and_no_paths(folder, tmp_path):
    write_gguf(tmp_path / "model.gguf", {3: random_weights()})
    with hostmoe.Backend(threads=1) as backend:
        layer = backend.load(hostmoe.Checkpoint(tmp_path / "model.gguf").experts(3))
        for tokens in (1, 2, 100):
            layer.forward(*random_call(tokens))
        samples = collect(folder)
        (counters,) = (json.loads(file.read_text()) for file in folder.glob("counters-*"))
    labels = {"pid": str(os.getpid()), "name": "model.gguf, layer 3", "model": "model.gguf", "layer": "3"}
    for load, tokens in {"decoding": 3, "prompts": 100}.items():
        assert values(samples, "hostmoe_tokens_total", load=load) == [tokens]
        assert values(samples, "hostmoe_layer_tokens_total", load=load, **labels) == [tokens]
        assert values(samples, "hostmoe_read_bytes_total", load=load) == [counters[load]["bytes_read"]]
        assert values(samples, "hostmoe_computing_seconds_total", load=load) == [counters[load]["computing_ns"] / 1e9]
    assert values(samples, "hostmoe_layer_gpu_cache_hits_total", **labels) == [0]
    assert not [label for each in samples for label in each.labels.values() if "/" in label]


def test_any_name_survives_and_no_series_comes_twice(folder):
    name = 'a "quoted" \\n back\\slash\nand a line, é'
    experts = hostmoe.Experts(*random_weights(), name=name)
    with hostmoe.Backend(threads=1) as first, hostmoe.Backend(threads=1) as second:
        layers = [backend.load(experts) for backend in (first, first, second)]
        samples = collect(folder)
    names = [each.labels["name"] for each in samples if each.name == "hostmoe_layer_look_ahead_hits_total"]
    assert len(names) == len(layers)
    assert sorted(names) == [name, name, f"{name} #2"]


def test_other_users_may_read_only_the_metrics_and_a_killed_process_leaves_no_series(folder, tmp_path):
    program = """
    import os, pathlib, signal, hostmoe
    os.umask(0o077)
    backend = hostmoe.Backend(threads=1)
    assert "hostmoe_calls_total" in next(pathlib.Path(os.environ["HOSTMOE_WATCH"]).glob("*.prom")).read_text()
    os.kill(os.getpid(), signal.SIGKILL)
    """
    run_program(tmp_path, program, status=-signal.SIGKILL)
    modes = {file.name.partition("-")[0]: file.stat().st_mode & 0o777 for file in folder.iterdir()}
    assert modes == {"counters": 0o600, "metrics": 0o644, "trace": 0o600}
    assert collect(folder) == []
