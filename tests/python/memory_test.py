"""The check that a whole model's experts fit, which the adapters for vLLM and SGLang make before a load."""

import os

import pytest
from support import EXPERTS, random_weights

import hostmoe
from hostmoe._memory import PlannedLoad, check_model_fits

LAYER_BYTES = 256 << 20
ALL_MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def layer_of(backend, size):
    experts = hostmoe.Experts(*random_weights())
    return PlannedLoad(backend, experts, size // PlannedLoad(backend, experts, 1, 0).weight_bytes(), 0)


@pytest.mark.parametrize("bits", [0, 8, 4])
def test_the_planned_size_is_the_loaded_one(backend, bits):
    experts = hostmoe.Experts(*random_weights(hidden=512, intermediate=512))
    loaded = backend.load(experts, quantize_bits=bits)
    assert PlannedLoad(backend, experts, EXPERTS, bits).weight_bytes() == pytest.approx(loaded.weight_bytes, rel=0.02)


def test_layers_that_fit_alone_are_refused_together(backend, monkeypatch):
    layer = layer_of(backend, LAYER_BYTES)
    too_many = [layer] * (ALL_MEMORY // LAYER_BYTES + 2)
    check_model_fits([layer], "Use fewer")
    with pytest.raises(hostmoe.Error, match="GB of memory are free.*Use fewer") as refusal:
        check_model_fits(too_many, "Use fewer")
    assert refusal.value.kind == "out_of_memory"
    monkeypatch.setenv("HOSTMOE_CHECK_MEMORY", "0")
    check_model_fits(too_many, "Use fewer")
