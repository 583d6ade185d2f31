"""The environment's settings, as the package sees them."""

import os

import numpy as np
import pytest
from hostmoe._core import _setting
from support import random_call, random_weights, run_program, write_gguf

import hostmoe


def test_a_setting_is_read_anew_in_its_canonical_spelling(monkeypatch):
    monkeypatch.delenv("HOSTMOE_LAYOUT", raising=False)
    assert _setting("HOSTMOE_LAYOUT") is None
    monkeypatch.setenv("HOSTMOE_LAYOUT", "In-Place\r")
    assert _setting("HOSTMOE_LAYOUT") == "in_place"
    monkeypatch.setenv("HOSTMOE_LAYOUT", "sideways")
    for name in ("HOSTMOE_LAYOUT", "HOSTMOE_NOTHING"):
        with pytest.raises(hostmoe.Error, match=name) as raised:
            _setting(name)
        assert raised.value.kind == "invalid_argument"


@pytest.mark.parametrize(
    ("name", "value", "asked", "default"),
    [
        ("HOSTMOE_PRECISE", "1", {"precise": True}, {"precise": False}),
        ("HOSTMOE_KERNELS", "onednn", {"kernels": "onednn"}, {"kernels": "automatic"}),
        ("HOSTMOE_LAYOUT", "in_place", {"layout": "in_place"}, {"layout": "packed"}),
        ("HOSTMOE_QUANTIZE", "4", {"quantize_bits": 4}, {"quantize_bits": 0}),
    ],
)
def test_a_load_takes_the_environment_unless_it_names_the_option(
    backend, tmp_path, monkeypatch, name, value, asked, default
):
    def outcome(**options):
        layer = backend.load(experts, **options)
        return layer.weight_bytes, layer.forward(*random_call()).tobytes()

    write_gguf(tmp_path / "model.gguf", {0: random_weights()})
    experts = hostmoe.Checkpoint(tmp_path / "model.gguf").experts(0)
    if name == "HOSTMOE_QUANTIZE":
        experts = hostmoe.Experts(*random_weights())
    usual, changed = outcome(), outcome(**asked)
    assert usual != changed
    monkeypatch.setenv(name, value)
    assert outcome() == changed
    assert outcome(**default) == usual


def test_arrays_can_be_reused_after_a_load_whatever_the_environment_says(backend, monkeypatch):
    monkeypatch.setenv("HOSTMOE_LAYOUT", "in_place")
    weights = random_weights()
    layer = backend.load(hostmoe.Experts(*weights))
    before = layer.forward(*random_call())
    weights[2][:] = 0
    assert np.array_equal(layer.forward(*random_call()), before)


def test_a_misspelt_switch_is_reported_once_even_before_a_backend_starts(tmp_path):
    program = """
        import sys
        import hostmoe
        hostmoe._core._setting("HOSTMOE_VLLM")
        print("asked", file=sys.stderr)
        hostmoe.Backend(threads=1)
    """
    said = run_program(tmp_path, program, env=os.environ | {"HOSTMOE_VLM": "1"}).stderr
    assert said.count("did you mean HOSTMOE_VLLM?") == 1
    assert said.index("HOSTMOE_VLM") < said.index("asked")
