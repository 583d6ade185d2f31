"""SGLang's server with the GPU tier, whose side is computed by SGLang's Triton kernels in the interpreter."""

import functools
import json

import numpy as np
import pytest
from granite import GRANITE, LONG_TEXT, download_granite
from server import PROMPTS, SGLANG_SERVE, serving
from stand_in_gpu import MODES, assert_worked
from transformers import AutoTokenizer

TOKENS = 8
TWO_RANKS = ["--tp-size", "2", "--disable-custom-all-reduce", "--kt-num-gpu-experts", "2"]
FOR_TWO_RANKS = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1", "SGLANG_NCCL_SO_PATH": "none"}


@pytest.fixture(scope="module")
def generate(models, tmp_path_factory):
    @functools.cache
    def run(model, mode, *arguments, **variables):
        folder, path, prompts = tmp_path_factory.mktemp("server"), models.get(model), PROMPTS
        if model == GRANITE:
            path = download_granite()
            prompts = [AutoTokenizer.from_pretrained(path)(LONG_TEXT).input_ids]
        if mode is not None:
            variables |= {"HOSTMOE_SGLANG": "1", "STAND_IN_GPU": mode, "STAND_IN_REPORT": str(folder / "work")}
        with serving(folder, SGLANG_SERVE, path, "--skip-server-warmup", *arguments, **variables) as server:
            tokens, scores = server.generate(prompts, TOKENS)
            assert ("hostmoe also uses the GPU" in server.log.read_text()) == (mode is not None)
            assert "no more work" not in server.log.read_text()
        return tokens, scores, mode and json.loads((folder / "work").read_text())

    return run


def assert_same(ours, stock):
    """Whatever the model's type, these kernels round their products to 16 bits."""
    assert ours[0] == stock[0]
    np.testing.assert_allclose(ours[1], stock[1], atol=0.02)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("model", ["qwen3_moe", "deepseek_v3", GRANITE])
def test_greedy_tokens_are_stocks(generate, model, mode):
    ours = generate(model, mode)
    assert_same(ours, generate(model, None))
    assert_worked(mode, ours[2], TOKENS)


def test_it_works_on_two_ranks_beside_sglangs_own_experts(generate):
    ours = generate("deepseek_v3", "cached", *TWO_RANKS, **FOR_TWO_RANKS)
    assert_same(ours, generate("deepseek_v3", None))
    assert ours[2]["streamed_experts"] > 0
    assert ours[2]["cache_hits"] > 0
