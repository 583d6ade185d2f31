"""Reading experts ahead from Python, and finding the routers of transformers' families."""

import re
import time

import numpy as np
import pytest
import torch
from families_test import FAMILIES, REFUSED
from support import EXPERTS, HIDDEN, random_call, random_weights
from tiny_models import TOKENS, experts_of, tiny_model

import hostmoe
from hostmoe.transformers import offload

UNGUESSED = {
    "deepseek_v4": "its first layers choose by the token's id",
    "zaya": "its router is a small network",
    "inkling": "its router has rows for the shared experts, which can take all of a tiny model's picks",
    "longcat_flash": "so can its experts that compute nothing",
}


@pytest.fixture
def backend():
    with hostmoe.Backend(threads=1, spin_us=60_000_000, look_ahead=True) as spinning:
        yield spinning


def recall(backend, layer, states, ids):
    """Gives the layer each input before and after another layer, which sets the order and lets it learn nothing."""
    hidden, weights = states.shape[1], np.ones((1, ids.shape[1]), np.float32)
    silent = backend.load(hostmoe.Experts(*(0 * each for each in random_weights(experts=1, hidden=hidden))))
    before = layer.counters()
    for index in (0, *range(len(ids))):
        read, is_first = backend.counters().look_ahead_bytes, silent.counters().calls == 0
        future = silent.submit(states[index, None], 0 * ids[index, None], weights)
        limit = time.monotonic() + 20
        while not (future.ready() and (is_first or backend.counters().look_ahead_bytes > read)):
            assert time.monotonic() < limit
            time.sleep(0.0005)
        future = layer.submit(states[index, None], ids[index, None], weights)
        while not future.ready():  # Waiting would put the one worker to sleep.
            time.sleep(0.0005)
    return (layer.counters().look_ahead_hits - before.look_ahead_hits) / ids.size


def test_expected_experts_are_counted(backend):
    layer, call = backend.load(hostmoe.Experts(*random_weights())), random_call(1)
    layer.expect([call[1][0, 0], -1])
    layer.forward(*call)
    assert re.search("look_ahead_calls=1, look_ahead_guesses=1, look_ahead_hits=1,", repr(layer.counters()))
    with pytest.raises(hostmoe.Error, match="no expert 7"):
        layer.expect([7])


def test_a_router_is_given_as_arrays(backend):
    random = np.random.default_rng(0)
    weights, bias, score_bias = (
        random.standard_normal(size, np.float32) for size in ((EXPERTS, HIDDEN), EXPERTS, EXPERTS)
    )
    states = random.standard_normal((40, HIDDEN), np.float32) / 8
    ids = (-1 / (1 + np.exp(-states @ weights.T - bias)) - score_bias / 4).argsort()[:, :2].copy()
    router = hostmoe.Router(torch.tensor(weights).bfloat16(), bias=bias, score_bias=score_bias / 4)
    experts = hostmoe.Experts(*random_weights(), router=router)
    del router
    assert experts.has_router
    assert recall(backend, backend.load(experts), states, ids) > 0.9
    with pytest.raises(ValueError, match="the router's weights"):
        hostmoe.Experts(*random_weights(), router=hostmoe.Router(weights[:, :32].copy()))
    with pytest.raises(ValueError, match="score_bias"):
        hostmoe.Router(weights, score_bias=bias[:3])


@pytest.mark.parametrize("family", [name for name in FAMILIES if name not in {*REFUSED, *UNGUESSED}])
@torch.no_grad()
def test_a_familys_router_is_found_in_its_modules_and_in_its_files(backend, family, tmp_path):
    model, calls = tiny_model(family), []
    for each in experts_of(model).values():  # Those for images are never called.
        each.register_forward_pre_hook(lambda *call: calls.append(call), with_kwargs=True)
    model(input_ids=TOKENS)
    module, given, named = calls[-1]
    states, ids = (each.contiguous().numpy() for each in (*given, *named.values())[:2])
    model.save_pretrained(tmp_path)
    offload(model, backend=backend)
    assert recall(backend, module._hostmoe.layer(), states, ids) > 0.8
    if family == "ernie4_5_vl_moe":  # Checkpoint refuses it, since its layers have experts of two sizes.
        return
    checkpoint = hostmoe.Checkpoint(tmp_path)
    assert recall(backend, backend.load(checkpoint.experts(checkpoint.layers[-1])), states, ids) > 0.8
