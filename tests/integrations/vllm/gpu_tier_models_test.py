"""vLLM's engine with the GPU tier, whose side is computed by vLLM's Triton kernels in the interpreter."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from engine import run_jobs, tiny_job
from granite import GRANITE, LONG_TEXT
from stand_in_gpu import MODES, assert_worked

TOKENS = 8
MODELS = ("qwen3_moe", "deepseek_v3", "granite")


@pytest.fixture(scope="module")
def results(tiny, tmp_path_factory):
    jobs = {family: tiny_job(tiny[family][0], TOKENS) for family in MODELS[:2]}
    jobs["granite"] = {"model": GRANITE, "prompts": [LONG_TEXT], "tokens": TOKENS, "options": {}}
    tiered = {f"{model} {mode}": job | {"gpu": mode} for model, job in jobs.items() for mode in MODES}
    folder = tmp_path_factory.mktemp("generate")
    with ThreadPoolExecutor() as pool:
        stock = pool.submit(run_jobs, folder / "stock.json", jobs)
        return run_jobs(folder / "ours.json", tiered, HOSTMOE_VLLM="1", HOSTMOE_GPU_CACHE="2GB") | stock.result()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("model", MODELS)
def test_greedy_tokens_are_stocks(results, model, mode):
    stock, ours = results[model], results[f"{model} {mode}"]
    assert ours["tokens"] == stock["tokens"]
    assert ours["log_probabilities"] == pytest.approx(stock["log_probabilities"], abs=0.02)
    assert_worked(mode, ours["work"], TOKENS)
