"""The one test of SGLang that every CI run has time for."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from hub_cache import cache_model
from server import PROMPTS, SGLANG_SERVE, serving

TOKENS = 24


def test_a_model_named_by_its_repository_gives_stocks_greedy_tokens(models, tmp_path):
    cache_model(models["qwen3_moe"], tmp_path / "hub", "tiny/qwen")

    def generate(name, **variables):
        folder = tmp_path / name
        folder.mkdir()
        variables |= {"HF_HUB_CACHE": str(tmp_path / "hub"), "HOSTMOE_WATCH": str(folder)}
        with serving(folder, SGLANG_SERVE, "tiny/qwen", **variables) as server:
            result = server.generate(PROMPTS, TOKENS)
            return *result, [json.loads(watched.read_text())["calls"] for watched in folder.glob("counters-*.json")]

    with ThreadPoolExecutor() as pool:
        stock, ours = pool.submit(generate, "stock"), pool.submit(generate, "ours", HOSTMOE_SGLANG="1")
    (expected_tokens, expected_scores, stock_calls), (tokens, scores, (calls,)) = stock.result(), ours.result()
    assert len(np.unique(expected_tokens)) > TOKENS  # A model that repeats itself would show little.
    assert stock_calls == []
    assert calls >= 3 * TOKENS
    assert (tmp_path / "ours/log").read_text().count("hostmoe holds the experts of 3 layers") == 1
    assert tokens == expected_tokens
    np.testing.assert_allclose(scores, expected_scores, atol=1e-3)
