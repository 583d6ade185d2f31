"""The one test of SGLang that every CI run has time for."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from hub_cache import cache_model
from server import PROMPTS, SGLANG_SERVE, serving

TOKENS = 24


def test_a_model_named_by_its_repository_gives_stocks_greedy_tokens(models, tmp_path):
    cache_model(models["qwen3_moe"], tmp_path / "hub", "tiny/qwen")

    def generate(name, *arguments, **variables):
        folder = tmp_path / name
        folder.mkdir()
        variables |= {"HF_HUB_CACHE": str(tmp_path / "hub"), "HOSTMOE_WATCH": str(folder)}
        with serving(folder, SGLANG_SERVE, "tiny/qwen", *arguments, **variables) as server:
            result = server.generate(PROMPTS, TOKENS)
            return *result, [json.loads(watched.read_text()) for watched in folder.glob("counters-*.json")]

    with ThreadPoolExecutor() as pool:
        stock = pool.submit(generate, "stock")
        ours = {
            "default": pool.submit(generate, "default", HOSTMOE_SGLANG="1"),
            # SGLang's own method computes these three experts, and overwrites its input.
            "split": pool.submit(generate, "split", "--kt-num-gpu-experts", "3", HOSTMOE_SGLANG="1"),
        }
    expected_tokens, expected_scores, stock_counters = stock.result()
    assert len(np.unique(expected_tokens)) > TOKENS  # A model that repeats itself would show little.
    assert stock_counters == []
    for name, run in ours.items():
        tokens, scores, (counters,) = run.result()
        assert counters["calls"] >= 3 * TOKENS
        assert [each["name"] for each in counters["layers"]] == [f"qwen, layer {number}" for number in range(3)]
        assert (tmp_path / name / "log").read_text().count("hostmoe holds the experts of 3 layers") == 1
        assert tokens == expected_tokens, name
        np.testing.assert_allclose(scores, expected_scores, atol=1e-3)
