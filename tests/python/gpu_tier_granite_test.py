"""The GPU tier with a real model in transformers, and its cache on that model's real routing."""

import argparse
import inspect
import time
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
import transformers
from granite import GRANITE, LONG_TEXT
from stand_in_gpu import MODES, StandInGpu, assert_worked, standing_in, work_of
from support import random_weights
from tiny_models import experts_of

import hostmoe.transformers
from hostmoe._gpu.frames import layout_of
from hostmoe._gpu.tier import Tier

NEW_TOKENS, ROUTED_TOKENS = 16, 1024
EXPERTS, TOP_K, FRAMES = 32, 8, 8
TEXTS = {"prose": topics["types"], "code": inspect.getsource(argparse)}


@pytest.fixture(scope="module")
def stock():
    return transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)


def tokens_of(text):
    return transformers.AutoTokenizer.from_pretrained(GRANITE)(text, return_tensors="pt").input_ids


def generate(model):
    return model.generate(tokens_of(LONG_TEXT), max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=None).tolist()


@pytest.mark.parametrize("mode", MODES)
def test_greedy_tokens_are_stocks(stock, mode):
    model = hostmoe.transformers.from_pretrained(GRANITE, dtype=torch.float32)
    with standing_in(mode) as tiers:
        assert generate(model) == generate(stock)
        assert_worked(mode, work_of(*tiers), NEW_TOKENS)


@torch.no_grad()
def routing_of(model, text):
    """The experts' ids, as [token, layer, slot]."""
    layers = []
    hooks = [
        each.register_forward_pre_hook(lambda module, given: layers.append(given[1]))
        for each in experts_of(model).values()
    ]
    model(tokens_of(text)[:, :ROUTED_TOKENS], logits_to_keep=1)
    for hook in hooks:
        hook.remove()
    return torch.stack(layers, 1).numpy()


def least_recently_used(routing):
    """Gives the hits and the uploads. Its uploads take no time, and a token never evicts an expert that it needs."""
    hits = 0
    for layer in routing.transpose(1, 0, 2).tolist():
        cached = []
        for ids in layer:
            hits += len(set(ids) & set(cached))
            cached = [*(expert for expert in cached if expert not in ids), *ids][-FRAMES:]
    return hits, routing.size - hits


def with_the_tier(routing):
    """The same for the real tier. Its layers are small, since only the ids matter."""
    backend, gpu = hostmoe.Backend(), StandInGpu()
    layers = [backend.load(hostmoe.Experts(*random_weights(experts=EXPERTS))) for _ in routing[0]]
    tier = Tier(gpu, [(layer, layout_of(layer)) for layer in layers], TOP_K, torch.float32)
    for each in tier.layers.values():
        each.kernel = "never called"
        tier.core.set_rates(each.number, [1, 1, 0, 1, 0, 0, 0], TOP_K)
    tier.hold_cache(tier.core.plan_cache(len(layers) * (FRAMES * layout_of(layers[0]).frame_bytes + 1024), True))
    cached = [each.cached for each in tier.layers.values()]
    assert {each.bank.frames for each in cached} == {FRAMES}

    hits, states, weights = 0, np.zeros((1, layers[0].hidden_size), np.float32), np.ones((1, TOP_K), np.float32)
    for token in routing:
        tier.core.step(gpu.stream())
        gpu.stream().synchronize()
        for layer, each, ids in zip(layers, cached, token, strict=True):
            hits += int(each.mask[ids].sum())
            layer.forward(states, ids[None].copy(), weights, skipped_experts=each.mask)
        time.sleep(0.005)  # A real step takes longer than this.
    return hits, tier.counters().cache_uploads


@pytest.mark.parametrize("text", TEXTS)
def test_the_cache_hits_as_often_as_lru_with_a_fifth_of_its_uploads(stock, text):
    routing = routing_of(stock, TEXTS[text])
    assert routing.shape == (ROUTED_TOKENS, 24, TOP_K)
    (hits, uploads), (lru_hits, lru_uploads) = with_the_tier(routing), least_recently_used(routing)
    print(f"\n{text}: hits {hits / routing.size:.1%}, uploads {uploads}")
    print(f"LRU: hits {lru_hits / routing.size:.1%}, uploads {lru_uploads}")
    assert hits >= lru_hits - 0.02 * routing.size
    assert uploads <= lru_uploads / 5
